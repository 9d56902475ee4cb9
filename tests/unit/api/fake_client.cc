#include "tests/unit/api/fake_client.h"

#include <algorithm>

#include "client/create_client.h"

namespace ark {
namespace {

class FakeVolume final : public Volume {
 public:
  FakeVolume(Loop& loop, std::vector<std::byte>& bytes, bool is_point)
      : loop_(loop), bytes_(bytes), is_point_(is_point), sent_(loop), send_(loop, [this] {
          ++FakeCluster::Get().sends;
          sent_.WakeAll();
        }) {}

  VolumeId id() const override { return VolumeId(is_point_ ? 0 : 1); }
  std::uint64_t size() const override { return bytes_.size(); }
  std::optional<WallTime> point_time() const override {
    return is_point_ ? std::optional(WallTime(1500ms)) : std::nullopt;
  }

  Task<Status> Read(ByteRange range, ReadSink& sink) override {
    ARK_CO_TRY(co_await Travel(range));
    for (std::uint64_t offset = range.end(); offset > range.offset;) {
      offset -= kSectorBytes;
      if (IsAllZero(Sector(offset))) {
        sink.OnHole({offset, kSectorBytes}, BlockState::kZero);
      } else {
        sink.OnData(offset, Sector(offset));
      }
    }
    co_return {};
  }

  Task<Status> Write(std::uint64_t offset, Buffer data) override {
    if (!active_) co_return Error(ErrorCode::kReadOnly, "not the writer");
    const ByteRange range{offset, data.size()};
    ARK_CO_TRY(co_await Travel(range));
    std::ranges::copy(data.bytes(), &bytes_[offset]);
    co_return {};
  }

  Task<Status> Zero(ByteRange range) override {
    return Write(range.offset, Buffer::Zeroed(range.length));
  }

  Task<Status> Resize(std::uint64_t size) override {
    bytes_.resize(size);
    co_return {};
  }

  // Holes alternate between their two kinds.
  Task<Result<std::vector<Extent>>> BlockStatus(ByteRange range) override {
    ARK_CO_TRY(co_await Travel(range));
    std::vector<Extent> extents;
    for (std::uint64_t offset = range.offset; offset < range.end(); offset += kSectorBytes) {
      const BlockState hole = offset % kKiB == 0 ? BlockState::kZero : BlockState::kAbsent;
      AppendExtent(extents,
                   {{offset, kSectorBytes}, IsAllZero(Sector(offset)) ? hole : BlockState::kData});
    }
    co_return extents;
  }

  Task<Result<std::uint64_t>> AllocatedBytes() override {
    std::uint64_t bytes = 0;
    for (std::uint64_t offset = 0; offset < size(); offset += kSectorBytes) {
      if (!IsAllZero(Sector(offset))) bytes += kSectorBytes;
    }
    co_return bytes;
  }

  Task<Status> Activate(Tenure /*tenure*/) override {
    if (!std::exchange(active_, true)) ++FakeCluster::Get().writers;
    co_return {};
  }

  Task<Status> Deactivate() override {
    if (std::exchange(active_, false)) --FakeCluster::Get().writers;
    co_return {};
  }

 private:
  Bytes Sector(std::uint64_t offset) const { return {&bytes_[offset], kSectorBytes}; }

  Task<Status> Travel(ByteRange range) {
    if (range.end() > size()) co_return Error(ErrorCode::kOutOfRange, "past the end");
    const FakeCluster& cluster = FakeCluster::Get();
    send_.Schedule();
    co_await sent_.Wait();
    co_await loop_.Sleep(cluster.latency);
    if (cluster.failure) co_return *cluster.failure;
    co_return {};
  }

  Loop& loop_;
  std::vector<std::byte>& bytes_;
  bool is_point_;
  bool active_ = false;
  WaitQueue sent_;
  Deferred send_;
};

class FakeClient final : public Client {
 public:
  explicit FakeClient(Loop& loop) : loop_(loop) {}

  Task<Result<std::unique_ptr<Volume>>> Open(std::string name, OpenOptions options) override {
    FakeCluster& cluster = FakeCluster::Get();
    cluster.options = options;
    const std::size_t at = name.find('@');
    const auto found = cluster.volumes.find(name.substr(0, at));
    if (found == cluster.volumes.end()) co_return Error(ErrorCode::kNotFound, "no volume " + name);
    std::unique_ptr<Volume> volume =
        std::make_unique<FakeVolume>(loop_, found->second, at != std::string::npos);
    if (options.activate) {
      ARK_CO_TRY(co_await volume->Activate({}));
    }
    co_return volume;
  }

  Task<Status> CreateVolume(std::string name, std::uint64_t size) override {
    if (FakeCluster::Get().volumes.try_emplace(name, size).second) co_return {};
    co_return Error(ErrorCode::kExists, name + " exists");
  }

  Task<Result<std::vector<Listed>>> ListVolumes() override {
    std::vector<Listed> listing;
    for (const auto& [name, bytes] : FakeCluster::Get().volumes) listing.push_back({name, {}});
    co_return listing;
  }
  Task<Result<std::vector<Listed>>> ListSnapshots(std::string /*volume*/) override {
    co_return NoStores();
  }
  Task<Status> CreateSnapshot(std::string /*volume*/, std::string /*snapshot*/) override {
    co_return NoStores();
  }
  Task<Status> RemoveSnapshot(std::string /*volume*/, std::string /*snapshot*/) override {
    co_return NoStores();
  }

 private:
  static Error NoStores() { return {ErrorCode::kUnavailable, "there are no stores"}; }

  Loop& loop_;
};

}  // namespace

FakeCluster& FakeCluster::Get() {
  static FakeCluster cluster;
  return cluster;
}

std::string DefaultArkDir() { return "default"; }

std::unique_ptr<Client> CreateClient(Reactor& reactor, const std::string& ark_dir,
                                     std::unique_ptr<Network> /*network*/) {
  FakeCluster::Get().directory = ark_dir;
  return std::make_unique<FakeClient>(reactor);
}

}  // namespace ark
