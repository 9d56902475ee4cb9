#include "ark-store/volume_history.h"

#include <fmt/core.h>

#include <algorithm>

#include "ark-store/keeps.h"
#include "ark-store/readings.h"
#include "ark-store/retention.h"
#include "base/log.h"
#include "base/text/times.h"
#include "proto/history/messages.h"

namespace ark {
namespace {

constexpr Duration kMergeRetryPeriod = 5s;
// Ticks are saved ever more rarely while a volume is idle.
constexpr Duration kTickSavePeriodMin = 1s;
constexpr Duration kTickSavePeriodMax = 600s;
// A group can be restored only as far as its idlest disk.
constexpr Duration kGroupTickSavePeriodMax = 5s;

std::string OriginOf(const HistoryKey& key, const spb::TableInfo& info) {
  return info.origin().empty() ? TableName(key, info.number()) : info.origin();
}

}  // namespace

std::shared_ptr<const Table> OpenTable(const Shelf& shelf, const HistoryKey& key,
                                       const spb::TableInfo& info) {
  const std::string name = TableName(key, info.number());
  Folder* folder = &shelf.folder(info.in_layer_folder());
  auto file = folder->Open(name);
  // Someone may have gathered both folders' files in one.
  if (auto gathered = file ? file : shelf.folder().Open(name); !file && gathered) {
    file = gathered;
    folder = &shelf.folder();
  }
  return std::make_shared<const Table>(std::move(file), folder->PathOf(name), info);
}

Status RemoveErased(const Shelf& shelf, const spb::Manifest& manifest) {
  const HistoryKey key = KeyOf(manifest.facts(), manifest.lane());
  // Tables without a manifest would count as a history that is lost.
  for (const bool layers : {false, true}) {
    ARK_ASSIGN(const auto names, shelf.folder(layers).List());
    for (const std::string& name : names) {
      const auto file = ParseStoreFileName(name);
      if (file && file->key == key && file->table > 0) ARK_TRY(shelf.folder(layers).Remove(name));
    }
    ARK_TRY(shelf.folder(layers).Sync());
  }
  if (!manifest.removed().empty()) return {};
  return TwinFile(shelf.folder(), ManifestName(key)).Remove();
}

VolumeHistory::VolumeHistory(Shelf& shelf, const HistoryKey& key, std::uint64_t next_number)
    : shelf_(shelf),
      key_(key),
      manifest_file_(shelf.folder(), ManifestName(key)),
      aged_at_(shelf.clock().Now()),
      written_at_(aged_at_),
      ticks_saved_at_(aged_at_) {
  manifest_.set_next_number(next_number);
}

VolumeHistory::~VolumeHistory() {
  shelf_.Account(accounted_bytes_, 0);
  for (const auto& [number, table] : tables_) {
    shelf_.Release(OriginOf(key_, table->info()), table->info().file_bytes());
  }
}

Result<std::shared_ptr<VolumeHistory>> VolumeHistory::Create(Shelf& shelf, const spb::Facts& facts,
                                                             std::uint32_t lane) {
  auto history = std::make_shared<VolumeHistory>(shelf, KeyOf(facts, lane));
  spb::Manifest manifest;
  manifest.set_lane(lane);
  manifest.set_next_number(1);
  manifest.set_wants_past(facts.writer_epoch() > 0);
  TakeFacts(manifest, facts);
  *manifest.mutable_state() = NewStreamState(
      WallTimeOf(facts.created()), facts.created_size() > 0 ? facts.created_size() : facts.size());
  ARK_TRY(history->Commit(std::move(manifest)));
  return history;
}

Result<std::shared_ptr<VolumeHistory>> VolumeHistory::Load(Shelf& shelf, const HistoryKey& key) {
  auto history = std::make_shared<VolumeHistory>(shelf, key);
  ARK_ASSIGN(const std::string bytes, history->manifest_file_.Load());
  spb::Manifest manifest;
  if (!manifest.ParseFromString(bytes) || KeyOf(manifest.facts(), manifest.lane()) != key ||
      !IsSound(manifest)) {
    return Error(ErrorCode::kCorrupt, shelf.folder().PathOf(ManifestName(key)) + " is malformed");
  }
  history->state_ = manifest.state();
  if (const std::uint64_t number = manifest.open_segment(); number > 0) {
    ARK_ASSIGN(history->segment_,
               Segment::Recover(shelf.folder(), TableName(key, number), number, history->state_));
  }
  history->Adopt(std::move(manifest));
  history->unsettled_ = !shelf.read_only() && history->manifest_file_.CountBadCopies() > 0;
  if (!shelf.read_only()) {
    Status ready = history->Settle();
    if (ready && history->segment_ && !history->damage()) ready = history->segment_->CutTail();
    if (!ready) history->SetTrouble(Concern::kAppends, ready.error().message());
  }
  return history;
}

std::string VolumeHistory::name() const {
  const std::scoped_lock lock(mutex_);
  return manifest_.facts().name();
}

bool VolumeHistory::Uses(std::uint64_t number) const {
  const std::scoped_lock lock(mutex_);
  return unsettled_ || number == manifest_.open_segment() || tables_.contains(number);
}

spb::Manifest VolumeHistory::Draft() const {
  spb::Manifest draft = manifest_;
  if (!segment_) *draft.mutable_state() = state_;
  return draft;
}

Status VolumeHistory::Commit(spb::Manifest next) {
  if (shelf_.read_only()) return Error(ErrorCode::kReadOnly, "the store was opened read-only");
  unsettled_ = true;
  ARK_TRY(manifest_file_.Save(next.SerializeAsString()));
  unsettled_ = false;
  Adopt(std::move(next));
  return {};
}

Status VolumeHistory::Settle() { return unsettled_ ? Commit(Draft()) : Status(); }

void VolumeHistory::Adopt(spb::Manifest next) {
  auto dropped = std::exchange(tables_, {});
  table_bytes_ = 0;
  for (const spb::TableInfo& info : next.tables()) {
    if (info.origin().empty()) table_bytes_ += info.file_bytes();
    if (auto kept = dropped.extract(info.number())) {
      tables_.insert(std::move(kept));
    } else {
      tables_.emplace(info.number(), OpenTable(shelf_, key_, info));
      shelf_.Retain(OriginOf(key_, info), info.file_bytes());
    }
  }
  // A file that stays behind is swept up at the next start.
  for (const auto& [number, table] : dropped) {
    shelf_.Release(OriginOf(key_, table->info()), table->info().file_bytes());
    (void)shelf_.folder(table->info().in_layer_folder()).Remove(TableName(key_, number));
  }
  if (const auto old = manifest_.open_segment(); old > 0 && old != next.open_segment()) {
    segment_.reset();
    if (!tables_.contains(old)) (void)shelf_.folder().Remove(TableName(key_, old));
  }
  if (next.open_segment() == 0) {
    state_ = next.state();
    unsaved_tick_.reset();
  }
  saved_age_ = next.age();
  manifest_ = std::move(next);
  Account();
}

void VolumeHistory::Account() {
  const std::uint64_t bytes = segment_ ? segment_->bytes() : 0;
  shelf_.Account(std::exchange(accounted_bytes_, bytes), bytes);
}

Status VolumeHistory::Learn(const spb::Facts& facts) {
  const std::scoped_lock lock(mutex_);
  if (shelf_.read_only() || manifest_.erased()) return {};
  Confirm(facts);
  const spb::Facts& known = manifest_.facts();
  if (facts.revision() < known.revision()) return {};
  // A removal is final, but the policy may still change.
  if (known.removed() != 0 && (facts.removed() != known.removed() || facts.name() != known.name() ||
                               facts.revision() == known.revision())) {
    return {};
  }
  // A staged volume is not listed and expires early, so no request may make one of a published one.
  if (facts.staged() && !known.staged()) return {};
  // Nor may it change how the history is to be read.
  if (facts.lanes() != known.lanes() || facts.restored() != known.restored()) return {};
  if (facts.name() == known.name() && facts.policy() == known.policy() && facts.removed() == 0 &&
      facts.staged() == known.staged() && facts.group() == known.group()) {
    *manifest_.mutable_facts() = facts;
    return {};
  }
  spb::Manifest next = Draft();
  *next.mutable_state() = state_;
  TakeFacts(next, facts);
  if (segment_) *next.mutable_state() = manifest_.state();
  return Commit(std::move(next));
}

TableList VolumeHistory::Tables() {
  TableList tables;
  tables.reserve(tables_.size() + 1);
  for (const auto& [number, table] : tables_) tables.push_back(table);
  if (segment_ && segment_->has_file()) {
    tables.push_back(segment_->Snapshot(FromMessage(state_.position().head())));
  }
  return tables;
}

spb::History VolumeHistory::Describe(const spb::QueryRequest& request) {
  spb::History history;
  history.set_trouble(trouble());
  std::unique_lock lock(mutex_);
  // A moment that was once offered for this volume should still be after a crash.
  if (!request.name().empty()) (void)SaveTicks();
  Summarize(manifest_, state_, request.with_activity(), history);
  history.set_stored_bytes(table_bytes_ + accounted_bytes_);
  if (segment_ && segment_->damage()) {
    history.set_damage(fmt::format("what follows {} is unreadable: {}",
                                   FormatTime(WallTimeOf(state_.position().time())),
                                   segment_->damage()->message()));
  }
  if (!request.has_at()) return history;
  const TableList tables = Tables();
  const spb::StreamState state = state_;
  lock.unlock();
  if (const Status read = AddReadings(state, tables, request.at(), history); !read) {
    history.set_damage(read.error().message());
  }
  return history;
}

Result<View> VolumeHistory::OpenView(Stamp stamp, Stamp after) {
  const std::scoped_lock lock(mutex_);
  for (const Stamp end : {stamp, after == Stamp{} ? stamp : after}) {
    if (IsPoint(manifest_, state_, end)) continue;
    return Error(ErrorCode::kOutOfRange,
                 fmt::format("this store has no point {}.{} of volume '{}'; it may have expired",
                             end.epoch.value, end.sequence, manifest_.facts().name()));
  }
  return View(Tables(), after, stamp);
}

VolumeHistory::Contents VolumeHistory::Snapshot() {
  const std::scoped_lock lock(mutex_);
  Contents contents{manifest_, Tables()};
  *contents.manifest.mutable_state() = state_;
  return contents;
}

void VolumeHistory::Inspect(
    const std::function<void(const spb::Manifest&, const spb::StreamState&)>& look) const {
  const std::scoped_lock lock(mutex_);
  look(manifest_, state_);
}

Status VolumeHistory::Edit(const Editor& editor, bool close_segment) {
  const std::scoped_lock lock(mutex_);
  if (manifest_.erased()) return Error(ErrorCode::kNotFound, "the history has expired");
  ARK_TRY(Settle());
  spb::Manifest next = Draft();
  if (close_segment && segment_ && segment_->damage()) return *segment_->damage();
  if (close_segment) ARK_TRY(CloseSegment(next));
  *next.mutable_state() = state_;
  ARK_TRY(editor(next, Tables()));
  if (next.open_segment() > 0) *next.mutable_state() = manifest_.state();
  ARK_TRY(Commit(std::move(next)));
  return manifest_.erased() ? RemoveErased(shelf_, manifest_) : Status();
}

Status VolumeHistory::Keep(const spb::KeepRequest& request) {
  return Edit([&](spb::Manifest& manifest, const TableList& /*tables*/) {
    return ApplyKeep(manifest, request);
  });
}

Status VolumeHistory::Replace(const spb::Manifest& copy) {
  const std::scoped_lock lock(mutex_);
  spb::Manifest next = copy;
  next.set_next_number(manifest_.next_number());
  // No append that was meant for the old history may fit the new one.
  spb::Position& position = *next.mutable_state()->mutable_position();
  position.set_serial(std::max(position.serial(), state_.position().serial()) + 1);
  position.clear_resume();
  next.set_lock(std::max(next.lock(), manifest_.lock()));
  // Here, because a snapshot may have been made while the tables were being copied.
  ARK_TRY(CarryKeeps(manifest_, next));
  if (manifest_.facts().revision() > next.facts().revision()) TakeFacts(next, manifest_.facts());
  ARK_TRY(Commit(std::move(next)));
  last_append_.clear();
  troubles_.clear();
  return {};
}

Status VolumeHistory::CutAtDamage() {
  const std::scoped_lock lock(mutex_);
  if (!segment_ || !segment_->damage()) return {};
  spb::Manifest next = Draft();
  ARK_TRY(CloseSegment(next));
  DropPinsPast(next, FromMessage(state_.position().complete()));
  return Commit(std::move(next));
}

Result<int> VolumeHistory::MendManifest() {
  const std::scoped_lock lock(mutex_);
  const int bad = manifest_.erased() ? 0 : manifest_file_.CountBadCopies();
  if (bad > 0) ARK_TRY(Commit(Draft()));
  return bad;
}

std::uint64_t VolumeHistory::ReserveTableNumber() {
  const std::scoped_lock lock(mutex_);
  manifest_.set_next_number(manifest_.next_number() + 1);
  return manifest_.next_number() - 1;
}

void VolumeHistory::Age() {
  const std::scoped_lock lock(mutex_);
  if (manifest_.erased()) return;
  const BootTime now = shelf_.clock().Now();
  manifest_.set_age(manifest_.age() + (now - std::exchange(aged_at_, now)).count());
  TakeSample(manifest_, state_);
  const Duration longest =
      manifest_.facts().group().empty() ? kTickSavePeriodMax : kGroupTickSavePeriodMax;
  // Either is tried again, and whatever makes it fail is reported by appends and merges.
  if (now - ticks_saved_at_ >= std::clamp((now - written_at_) / 4, kTickSavePeriodMin, longest)) {
    (void)SaveTicks();
  }
  if (unsettled_ || ShouldSaveAge(manifest_, state_, saved_age_)) (void)Commit(Draft());
}

Status VolumeHistory::Flush() {
  const std::scoped_lock lock(mutex_);
  if (manifest_.erased()) return {};
  ARK_TRY(SaveTicks());
  return manifest_.age() == saved_age_ ? Status() : Commit(Draft());
}

std::size_t VolumeHistory::index_items() const {
  const std::scoped_lock lock(mutex_);
  return segment_ ? segment_->index_items() : 0;
}

std::optional<Error> VolumeHistory::damage() const {
  const std::scoped_lock lock(mutex_);
  return segment_ ? segment_->damage() : std::nullopt;
}

void VolumeHistory::SetTrouble(Concern concern, const std::string& text) {
  const std::scoped_lock lock(mutex_);
  if (concern == Concern::kMerging) merge_failed_at_ = shelf_.clock().Now();
  if (text.empty()) {
    troubles_.erase(concern);
  } else if (std::exchange(troubles_[concern], text) != text) {
    Log(LogLevel::kError, "volume '{}': {}", manifest_.facts().name(), text);
  }
}

std::unique_lock<std::mutex> VolumeHistory::AwaitUpkeep() {
  ++upkeep_waiters_;
  std::unique_lock lock(upkeep_mutex_);
  --upkeep_waiters_;
  return lock;
}

bool VolumeHistory::MayMerge() const {
  const std::scoped_lock lock(mutex_);
  return !troubles_.contains(Concern::kMerging) ||
         shelf_.clock().Now() - merge_failed_at_ >= kMergeRetryPeriod;
}

std::string VolumeHistory::trouble() const {
  const std::scoped_lock lock(mutex_);
  if (segment_ && segment_->damage()) return segment_->damage()->message();
  return troubles_.empty() ? "" : troubles_.begin()->second;
}

}  // namespace ark
