#include "ark-store/store.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "ark-store/inheritance.h"
#include "ark-store/mend.h"
#include "ark-store/merge.h"
#include "ark-store/reconcile.h"
#include "ark-store/retention.h"
#include "ark-store/stream_state.h"
#include "ark-store/volume_history.h"
#include "base/log.h"
#include "proto/history/messages.h"
#include "proto/history/removals.h"

namespace ark {
namespace {

using Concern = VolumeHistory::Concern;

// Bounds the open segments' indexes together, at about 110 MiB.
constexpr std::size_t kIndexItemsMax = 2 * kMiB;
constexpr std::uint64_t kFetchBytesMax = kMiB;
constexpr std::size_t kProblemsMax = 20;
constexpr std::size_t kHistoriesMax = 256 * kKiB;
constexpr std::size_t kFactsBytesMax = 4 * kKiB;
constexpr int kPeersMax = 1024;
constexpr Duration kUsageWindow = 3600s;
constexpr Duration kUsageInterval = 10s;
// An idle store looks for work to do once a second.
constexpr Duration kMergePatienceMin = 3s;

class ViewReader final : public PointReader {
 public:
  ViewReader(View view, std::weak_ptr<VolumeHistory> history)
      : view_(std::move(view)), history_(std::move(history)) {}
  Result<Blocks> Read(ByteRange range) override { return Noted(view_.ReadBlocks(range)); }
  Result<std::vector<PointExtent>> Extents(ByteRange range) override {
    return Noted(view_.Extents(range));
  }
  void DropCaches() override { view_.DropCaches(); }

 private:
  template <typename T>
  Result<T> Noted(Result<T> result) {
    if (const auto history = result ? nullptr : history_.lock()) history->Suspect();
    return result;
  }

  View view_;
  std::weak_ptr<VolumeHistory> history_;
};

Status CheckFacts(const spb::Facts& facts, std::uint32_t lane) {
  if (facts.volume() == 0 || facts.lanes() > kLanesMax || lane >= facts.lanes() ||
      std::max(facts.size(), facts.created_size()) > kVolumeBytesMax ||
      (facts.size() | facts.created_size()) % kSectorBytes != 0) {
    return Error(ErrorCode::kInvalid, "the volume's id, lanes or size are out of bounds");
  }
  if (facts.ByteSizeLong() > kFactsBytesMax) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("the volume's names and policy exceed {} bytes", kFactsBytesMax));
  }
  if (!std::ranges::all_of(std::array{facts.created(), facts.as_of(), facts.removed()},
                           IsKeptTime)) {
    return Error(ErrorCode::kInvalid, "the volume's times are not from 1970 to 2160");
  }
  return {};
}

Status Unchanged(spb::Manifest& /*manifest*/, const TableList& /*tables*/) { return {}; }

bool IsErased(const VolumeHistory& history) {
  bool erased = false;
  history.Inspect([&](const spb::Manifest& manifest, const auto&) { erased = manifest.erased(); });
  return erased;
}

}  // namespace

Store::Store(StoreOptions options) : shelf_(std::move(options)) {}
Store::~Store() = default;

Result<std::unique_ptr<Store>> Store::Load(StoreOptions options) {
  auto store = std::make_unique<Store>(std::move(options));
  ARK_TRY(store->LoadHistories());
  return store;
}

Status Store::LoadHistories() {
  struct TableFile {
    Folder* folder;
    std::uint64_t number;
  };
  std::map<HistoryKey, std::vector<TableFile>> found;
  for (const bool layers : {false, true}) {
    if (layers && !shelf_.has_layer_folder()) continue;
    Folder& folder = shelf_.folder(layers);
    ARK_ASSIGN(const auto names, folder.List());
    for (const std::string& name : names) {
      const auto file = ParseStoreFileName(name);
      if (!file) continue;
      auto& tables = found[file->key];
      if (file->table > 0) tables.push_back({&folder, file->table});
    }
  }
  for (const auto& [key, tables] : found) {
    auto history = VolumeHistory::Load(shelf_, key);
    if (history.Is(ErrorCode::kNotFound) && tables.empty()) continue;
    if (!history) {
      Log(LogLevel::kError, "{}", history.error().message());
      unreadable_.emplace(key, history.error());
      continue;
    }
    if (!shelf_.read_only()) {
      for (const TableFile& table : tables) {
        if (!(*history)->Uses(table.number))
          (void)table.folder->Remove(TableName(key, table.number));
      }
    }
    if (!IsErased(**history)) {
      histories_.emplace(key, std::move(*history));
      continue;
    }
    if (!shelf_.read_only()) (void)RemoveErased(shelf_, (*history)->Snapshot().manifest);
    Retire(**history);
  }
  return {};
}

void Store::Retire(VolumeHistory& history) {
  auto manifest = std::make_shared<const spb::Manifest>(history.Snapshot().manifest);
  const std::scoped_lock lock(mutex_);
  if (!manifest->removed().empty()) erased_[history.key()] = std::move(manifest);
  merged_by_.erase(history.key());
  histories_.erase(history.key());
}

void Store::ForgetRemovals(const std::set<std::uint64_t>& in_use) {
  // No new history takes over the manifest's name meanwhile.
  const std::scoped_lock lock(creation_mutex_, mutex_);
  std::erase_if(erased_, [&](const auto& entry) {
    const auto& [key, manifest] = entry;
    if (histories_.contains(key)) return true;
    if (arriving_.contains(key) ||
        std::ranges::any_of(manifest->removed(), [&](auto id) { return in_use.contains(id); })) {
      return false;
    }
    spb::Manifest forgotten = *manifest;
    forgotten.clear_removed();
    return RemoveErased(shelf_, forgotten).has_value();
  });
}

Result<std::shared_ptr<VolumeHistory>> Store::Find(const HistoryKey& key) const {
  const std::scoped_lock lock(mutex_);
  if (const auto found = histories_.find(key); found != histories_.end()) return found->second;
  if (const auto found = unreadable_.find(key); found != unreadable_.end()) {
    return Error(ErrorCode::kCorrupt, found->second.message());
  }
  if (arriving_.contains(key)) {
    return Error(ErrorCode::kUnavailable, "this store is still copying that history");
  }
  return Error(ErrorCode::kNotFound,
               fmt::format("this store has no history of volume {:x}", key.volume.value));
}

Store::HistoryList Store::Named(const std::string& name) const {
  HistoryList list;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [key, history] : histories_) list.push_back(history);
  }
  if (!name.empty()) std::erase_if(list, [&](const auto& one) { return one->name() != name; });
  return list;
}

Result<StreamPosition> Store::Open(const VolumeFacts& facts, std::uint32_t lane) {
  const spb::Facts message = ToMessage(facts);
  ARK_TRY(CheckFacts(message, lane));
  const HistoryKey key = KeyOf(message, lane);
  auto history = Find(key);
  if (history.Is(ErrorCode::kNotFound)) {
    const std::scoped_lock creating(creation_mutex_);
    history = Find(key);
    if (history.Is(ErrorCode::kNotFound)) {
      if (const std::scoped_lock lock(mutex_); histories_.size() >= kHistoriesMax) {
        return Error(ErrorCode::kNoSpace,
                     fmt::format("a store holds at most {} histories; add a store", kHistoriesMax));
      }
      ARK_ASSIGN(history, VolumeHistory::Create(shelf_, message, lane));
      for (const auto& parent : facts.parent_pin.empty() ? HistoryList() : Named()) {
        if (Inherit(**history, *parent)) break;
      }
      const std::scoped_lock lock(mutex_);
      histories_.emplace(key, *history);
    }
  }
  ARK_TRY(history);
  ARK_TRY((*history)->Learn(message));
  return (*history)->Position();
}

Status Store::Learn(const VolumeFacts& facts) {
  const spb::Facts message = ToMessage(facts);
  ARK_TRY(CheckFacts(message, 0));
  for (std::uint32_t lane = 0; lane < facts.lanes; ++lane) {
    if (const auto history = Find(KeyOf(message, lane))) ARK_TRY((*history)->Learn(message));
  }
  return {};
}

Result<StreamPosition> Store::Append(const HistoryKey& key, std::uint64_t serial,
                                     std::span<const std::string> batches) {
  ARK_ASSIGN(const auto history, Find(key));
  return history->Append(serial, batches);
}

Result<spb::QueryReply> Store::Query(const spb::QueryRequest& request) {
  // A store that cannot write still answers.
  for (const spb::Facts& facts : request.facts()) (void)Learn(FromMessage(facts));
  spb::QueryReply reply;
  for (const auto& history : Named(request.name())) {
    *reply.add_histories() = history->Describe(request);
    history->Inspect([&](const spb::Manifest& manifest, const spb::StreamState& /*state*/) {
      TellRemovals(history->key(), manifest.removed(), reply);
    });
  }
  reply.set_data_address(data_address_);
  reply.set_used_bytes(shelf_.used_bytes());
  reply.set_capacity_bytes(shelf_.capacity_bytes());
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, error] : unreadable_) reply.add_unreadable(error.message());
  for (const auto& [key, manifest] : erased_) {
    if (!request.name().empty() && manifest->facts().name() != request.name()) continue;
    TellRemovals(key, manifest->removed(), reply);
  }
  if (!usage_.empty()) {
    const auto& [then, used] = usage_.front();
    const std::chrono::duration<double> passed =
        std::max<Duration>(shelf_.clock().Now() - then, 1s);
    reply.set_growth_bytes_per_second(
        (static_cast<double>(reply.used_bytes()) - static_cast<double>(used)) / passed.count());
  }
  return reply;
}

Status Store::Keep(const spb::KeepRequest& request) {
  ARK_ASSIGN(const auto history, Find(FromMessage(request.key())));
  return history->Keep(request);
}

Result<std::unique_ptr<PointReader>> Store::OpenPoint(const HistoryKey& key, Stamp stamp) {
  ARK_ASSIGN(const auto history, Find(key));
  ARK_ASSIGN(View view, history->OpenView(stamp));
  return std::make_unique<ViewReader>(std::move(view), history);
}

Result<spb::DiffReply> Store::Diff(const spb::DiffRequest& request) {
  ARK_ASSIGN(const auto history, Find(FromMessage(request.key())));
  ARK_ASSIGN(View view,
             history->OpenView(FromMessage(request.newer()), FromMessage(request.older())));
  std::uint64_t offset = request.offset();
  if (offset >= kVolumeBytesMax) return Error(ErrorCode::kInvalid, "the offset is past 64 TiB");
  ARK_ASSIGN(const auto extents, view.Extents({offset, kVolumeBytesMax - offset}));
  spb::DiffReply reply;
  for (const PointExtent& extent : extents) {
    if (static_cast<BlockState>(extent.state) != BlockState::kAbsent) {
      spb::Range& range = *reply.add_ranges();
      range.set_offset(offset);
      range.set_length(extent.length);
    }
    offset += extent.length;
  }
  reply.set_next_offset(offset);
  return reply;
}

Result<spb::FetchReply> Store::Fetch(const spb::FetchRequest& request) {
  ARK_ASSIGN(const auto history, Find(FromMessage(request.key())));
  const ByteRange range{request.range().offset(), request.range().length()};
  if (range.length > kFetchBytesMax || range.offset > kVolumeBytesMax) {
    return Error(ErrorCode::kInvalid, "the range to fetch is out of bounds");
  }
  spb::FetchReply reply;
  if (request.has_manifest()) {
    ARK_TRY(history->Edit(
        [&](spb::Manifest& manifest, const TableList&) {
          reply.set_data(manifest.SerializeAsString());
          return Status();
        },
        true));
    return reply;
  }
  const TableList tables = history->Snapshot().tables;
  reply.mutable_data()->resize(range.length);
  const MutableBytes into = std::as_writable_bytes(std::span(*reply.mutable_data()));
  if (request.has_stamp()) {
    ARK_TRY(View(tables, {}, FromMessage(request.stamp())).Read(range.offset, into));
    return reply;
  }
  for (const auto& table : tables) {
    if (table->info().number() != request.table()) continue;
    ARK_ASSIGN(const auto file, table->file());
    ARK_TRY(file->Read(range.offset, into));
    return reply;
  }
  return Error(ErrorCode::kStale, "the table has been merged away");
}

Result<spb::VerifyReply> Store::Verify(const spb::VerifyRequest& request) {
  if (request.peers_size() > kPeersMax) {
    return Error(ErrorCode::kInvalid, fmt::format("a store has at most {} peers", kPeersMax));
  }
  Peers peers;
  for (const std::string& address : request.peers()) {
    if (connector_) peers.push_back(connector_(address));
  }
  spb::VerifyReply report;
  RecoverUnreadable(peers, report);
  for (const auto& history : Named(request.name())) {
    const auto upkeep = history->AwaitUpkeep();
    VerifyHistory(*history, {peers, stopping_, /*may_cut=*/true}, report);
  }
  if (stopping_) return Error(ErrorCode::kUnavailable, "the store is stopping");
  return report;
}

void Store::RecoverUnreadable(const Peers& peers, spb::VerifyReply& report) {
  const std::scoped_lock recovering(recovery_mutex_);
  std::unique_lock lock(mutex_);
  const auto unreadable = unreadable_;
  lock.unlock();
  for (const auto& [key, error] : unreadable) {
    // Files of a newer format are not damaged, and must be left alone.
    const bool damaged =
        error.code() == ErrorCode::kCorrupt || error.code() == ErrorCode::kNotFound;
    const auto history =
        damaged ? RecreateHistory(shelf_, key, {peers, stopping_}).value_or(nullptr) : nullptr;
    if (history == nullptr) {
      report.set_lost(report.lost() + 1);
      report.add_findings("a whole history is unreadable: " + error.message());
      continue;
    }
    report.set_repaired(report.repaired() + 1);
    report.add_findings("mended from another store: " + error.message());
    const std::scoped_lock relock(mutex_);
    unreadable_.erase(key);
    histories_.emplace(key, history);
  }
}

Status Store::CopyHistory(const HistoryKey& key, const Peers& peers) {
  {
    const std::scoped_lock creating(creation_mutex_);
    if (!Find(key).Is(ErrorCode::kNotFound)) return {};
    const std::scoped_lock lock(mutex_);
    arriving_.insert(key);
  }
  const auto history = RecreateHistory(shelf_, key, {peers, stopping_});
  const std::scoped_lock lock(mutex_);
  arriving_.erase(key);
  if (!history) return history.error();
  histories_.emplace(key, *history);
  return {};
}

Status Store::Reconcile(const HistoryKey& key, std::span<const spb::History> theirs,
                        const std::set<std::uint64_t>& removed, bool fed, const Peers& peers) {
  const auto history = Find(key);
  if (!history) return {};
  return ark::Reconcile(**history, theirs, removed, fed, {peers, stopping_});
}

void Store::Heal(const Peers& peers) {
  spb::VerifyReply report;
  RecoverUnreadable(peers, report);
  for (const auto& history : Named()) HealHistory(*history, {peers, stopping_});
}

void Store::Patrol(const Peers& peers, const Pace& pace) {
  const Pace unless_stopping = [&](bool behind) { return !stopping_ && pace(behind); };
  const auto histories = [this] {
    const HistoryList all = Named();
    return std::vector<std::weak_ptr<VolumeHistory>>(all.begin(), all.end());
  }();
  for (const auto& next : histories) {
    const auto history = next.lock();
    if (history != nullptr) PatrolHistory(*history, {peers, stopping_}, unless_stopping);
  }
}

void Store::Tick() {
  std::size_t items = 0;
  std::shared_ptr<VolumeHistory> largest;
  for (const auto& history : Named()) {
    history->Age();
    items += history->index_items();
    if (largest == nullptr || history->index_items() > largest->index_items()) largest = history;
  }
  if (items > kIndexItemsMax) (void)largest->Edit(Unchanged, true);

  tight_ = shelf_.tight();
  const BootTime now = shelf_.clock().Now();
  const std::scoped_lock lock(mutex_);
  behind_ = std::ranges::any_of(merged_by_, [now](const auto& due) { return due.second < now; });
  if (usage_.empty() || now - usage_.back().first >= kUsageInterval) {
    usage_.emplace_back(now, shelf_.used_bytes());
  }
  while (now - usage_.front().first > kUsageWindow) usage_.pop_front();
}

bool Store::MergeStep(const Pace& pace) {
  bool worked = false;
  for (const auto& history : Named()) {
    const std::unique_lock upkeep(history->upkeep_mutex(), std::try_to_lock);
    if (!upkeep || stopping_ || !history->MayMerge()) continue;
    Duration patience = kMergePatienceMin;
    history->Inspect([&](const spb::Manifest& manifest, const spb::StreamState& /*state*/) {
      patience = std::max(patience, ExpiryStep(PolicyOf(manifest)));
    });
    const auto note_due = [&](bool afresh) {
      const BootTime due = shelf_.clock().Now() + patience;
      const std::scoped_lock lock(mutex_);
      BootTime& noted = merged_by_.try_emplace(history->key(), due).first->second;
      noted = afresh ? due : std::min(noted, due);
    };
    note_due(false);
    const Result<bool> step = RetentionStep(*history, [&] {
      return pace && !stopping_ && !tight_ && pace(behind_ || history->upkeep_awaited());
    });
    if (!step.value_or(false)) note_due(true);
    history->SetTrouble(Concern::kMerging, step ? "" : "merging fails: " + step.error().message());
    if (step.Is(ErrorCode::kCorrupt)) history->Suspect();
    worked = worked || step.value_or(false);
    if (IsErased(*history)) Retire(*history);
  }
  return worked;
}

void Store::Flush() {
  for (const auto& history : Named()) {
    if (const Status saved = history->Flush(); !saved) {
      Log(LogLevel::kWarning, "{}", saved.error().message());
    }
  }
}

StoreHealth Store::Health() const {
  StoreHealth health{shelf_.used_bytes(), shelf_.capacity_bytes()};
  if (shelf_.full()) {
    health.problems.emplace_back(
        "it is full, and takes no new history; give it more space, or keep less with 'ark policy "
        "set'");
  }
  for (const auto& history : Named()) {
    history->Inspect([&](const spb::Manifest& manifest, const spb::StreamState& state) {
      const bool fed_from_creation = FromMessage(state.runs(0).first()) == Stamp{} &&
                                     FromMessage(state.runs(0).last()) != Stamp{};
      if (manifest.wants_past() && !fed_from_creation) {
        health.work.push_back(fmt::format("fetching the past of '{}'", manifest.facts().name()));
      }
    });
    const std::string trouble = history->trouble();
    if (!trouble.empty()) {
      health.problems.push_back(fmt::format("volume '{}': {}", history->name(), trouble));
    }
  }
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, error] : unreadable_) {
    health.problems.push_back("a history is unreadable; run 'ark verify': " + error.message());
  }
  health.problems.resize(std::min(health.problems.size(), kProblemsMax));
  health.work.resize(std::min(health.work.size(), kProblemsMax));
  return health;
}

}  // namespace ark
