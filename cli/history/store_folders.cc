#include "cli/history/store_folders.h"

#include <algorithm>
#include <filesystem>

#include "ark-store/store.h"
#include "ark-store/store_folder.h"
#include "cli/command.h"

namespace ark {
namespace {

Result<std::unique_ptr<Store>> LoadStore(const std::string& path, const std::string& key_file,
                                         bool mend) {
  // Reading comes first, since owning would make a store of any empty folder.
  StorePaths given;
  if (!key_file.empty()) given.key_file = std::filesystem::absolute(key_file);
  ARK_ASSIGN(StoreFolder folder, OpenStoreFolder(path, FolderAccess::kRead, given));
  if (!folder.encrypted) given = {};
  if (mend) {
    if (auto owned = OpenStoreFolder(path, FolderAccess::kOwn, given)) folder = std::move(*owned);
  }
  return Store::Load(std::move(folder.options));
}

class PointSource final : public CopySource {
 public:
  using Homes = std::vector<std::unique_ptr<PointReader>>;
  PointSource(std::uint64_t size, std::vector<Homes> lanes)
      : size_(size), lanes_(std::move(lanes)) {}

  std::uint64_t size() const override { return size_; }

  Task<Result<std::vector<Extent>>> Map(ByteRange range) override {
    if (lanes_.size() > 1) {
      range.length =
          std::min(range.length, RoundUp(range.offset + 1, kLaneStripeBytes) - range.offset);
    }
    Result<std::vector<PointExtent>> found;
    for (const auto& home : HomesOf(range.offset)) {
      found = home->Extents(range);
      if (found) break;
    }
    ARK_CO_TRY(found);
    std::vector<Extent> extents;
    for (const PointExtent& extent : *found) {
      AppendExtent(extents, {{range.offset, extent.length}, static_cast<BlockState>(extent.state)});
      range.offset += extent.length;
    }
    co_return extents;
  }

  Task<Status> Read(std::uint64_t offset, MutableBytes into) override {
    co_return ReadRange(offset, into);
  }

 private:
  const Homes& HomesOf(std::uint64_t offset) const { return lanes_[LaneOf(offset, lanes_.size())]; }

  // A piece of a copy never crosses a stripe.
  // NOLINTNEXTLINE(misc-no-recursion): each level halves the range.
  Status ReadRange(std::uint64_t offset, MutableBytes into) const {
    const ByteRange range{offset, into.size()};
    MemorySink sink(offset, into);
    Status outcome;
    for (const auto& home : HomesOf(offset)) {
      const Result<Blocks> blocks = home->Read(range);
      outcome = blocks ? DeliverBlocks(*blocks, range, sink) : blocks.error();
      if (outcome) return outcome;
    }
    // The copies may be damaged in different places.
    if (HomesOf(offset).size() == 1 || into.size() <= kBlockBytes) return outcome;
    const std::size_t half = RoundUp(into.size() / 2, kBlockBytes);
    ARK_TRY(ReadRange(offset, into.first(half)));
    return ReadRange(offset + half, into.subspan(half));
  }

  std::uint64_t size_;
  std::vector<Homes> lanes_;  // None is empty.
};

}  // namespace

Result<StoreFolders> StoreFolders::Open(const std::vector<std::string>& paths,
                                        const std::string& key_file, bool mend) {
  StoreFolders folders;
  std::vector<Error> failures;
  for (const std::string& path : paths) {
    if (folders.stores_.contains(path)) continue;
    if (auto store = LoadStore(path, key_file, mend)) {
      (*store)->set_data_address(path);
      folders.stores_[path] = std::move(*store);
    } else {
      failures.push_back(store.error().While("cannot use the store in " + path));
    }
  }
  if (folders.stores_.empty()) return failures.at(0);
  for (const Error& failure : failures) Note("warning: " + failure.message());
  const std::map<std::string, std::weak_ptr<Store>> peers(folders.stores_.begin(),
                                                          folders.stores_.end());
  for (const auto& [path, store] : folders.stores_) {
    store->set_connector([peers](const std::string& address) { return peers.at(address).lock(); });
  }
  return folders;
}

std::map<std::string, std::shared_ptr<StoreApi>> StoreFolders::ByAddress() const {
  return {stores_.begin(), stores_.end()};
}

HistoryClient StoreFolders::History() const {
  std::vector<std::shared_ptr<StoreApi>> stores;
  stores.reserve(stores_.size());
  for (const auto& [path, store] : stores_) stores.push_back(store);
  return HistoryClient(std::move(stores));
}

Result<std::unique_ptr<CopySource>> StoreFolders::OpenPoint(const PointDescriptor& point) const {
  std::vector<PointSource::Homes> lanes(point.lanes.size());
  for (std::uint32_t lane = 0; lane < lanes.size(); ++lane) {
    Error failure(ErrorCode::kNotFound, "none of these stores holds all of the point");
    for (const std::string& home : point.lanes[lane].homes) {
      auto reader =
          stores_.at(home)->OpenPoint({point.cluster, point.volume, lane}, point.lanes[lane].stamp);
      if (reader) {
        lanes[lane].push_back(std::move(*reader));
      } else {
        failure = reader.error();
      }
    }
    if (lanes[lane].empty()) return failure;
  }
  return std::unique_ptr<CopySource>(std::make_unique<PointSource>(point.size, std::move(lanes)));
}

}  // namespace ark
