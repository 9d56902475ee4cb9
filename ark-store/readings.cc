#include "ark-store/readings.h"

#include <algorithm>

#include "ark-store/keeps.h"
#include "ark-store/retention.h"
#include "ark-store/stream_state.h"
#include "proto/history/messages.h"

namespace ark {

bool IsSound(const spb::Manifest& manifest) {
  const spb::StreamState& state = manifest.state();
  return !state.runs().empty() && (!state.position().in_gap() || !state.gaps().empty()) &&
         manifest.lane() < std::max(manifest.facts().lanes(), 1U) &&
         manifest.facts().lanes() <= kLanesMax;
}

bool IsPoint(const spb::Manifest& manifest, const spb::StreamState& state, Stamp stamp) {
  // A pin may lie past the end of a damaged segment.
  if (manifest.erased() || stamp > FromMessage(state.position().complete())) return false;
  return std::ranges::any_of(state.runs(), [&](const auto& run) { return Covers(run, stamp); }) ||
         std::ranges::any_of(manifest.pins(),
                             [&](const auto& pin) { return FromMessage(pin.stamp()) == stamp; });
}

Result<Stamp> StampAt(const TableList& tables, const spb::Run& run, std::int64_t time) {
  const Stamp first = FromMessage(run.first());
  const Stamp last = FromMessage(run.last());
  if (time >= run.to() || first == last) return last;
  // True of a prefix of the journal's changes, because time only advances within a run.
  const auto included = [&](Stamp stamp, std::int64_t at) {
    return stamp <= first || (stamp <= last && at <= time);
  };
  const Table* table = nullptr;
  for (const auto& candidate : tables) {
    const spb::TableInfo& info = candidate->info();
    if (info.has_first_change() &&
        included(FromMessage(info.first_change()), info.first_change_time())) {
      table = candidate.get();
    }
  }
  if (table == nullptr) return first;
  ARK_ASSIGN(const auto marks, table->Marks());
  const auto past = std::ranges::partition_point(
      marks, [&](const BatchMark& mark) { return included(mark.stamp, mark.time); });
  if (past == marks.begin()) return Error(ErrorCode::kCorrupt, table->path() + " is malformed");
  ARK_ASSIGN(const auto file, table->file());
  const auto batch = ReadBatch(*file, std::prev(past)->position, table->info().data_bytes());
  if (!batch) return batch.error().While(table->path());
  Stamp stamp = first;
  for (const Record& record : batch->records) {
    if (IsChange(record.kind) && included(record.stamp, NanosOf(record.time))) {
      stamp = std::max(stamp, record.stamp);
    }
  }
  return stamp;
}

void Summarize(const spb::Manifest& manifest, const spb::StreamState& state, bool with_activity,
               spb::History& history) {
  *history.mutable_facts() = manifest.facts();
  history.set_lane(manifest.lane());
  *history.mutable_position() = state.position();
  history.mutable_position()->clear_resume();
  *history.mutable_runs() = state.runs();
  *history.mutable_gaps() = state.gaps();
  for (spb::Gap& gap : *history.mutable_gaps()) {
    if (std::ranges::count(manifest.resumed(), gap.from()) > 0)
      gap.set_reason("protection was off");
  }
  *history.mutable_holds() = manifest.holds();
  if (with_activity) *history.mutable_activity() = state.activity();
  history.set_lock(manifest.lock());
  const Stamp complete = FromMessage(state.position().complete());
  Assign(history.mutable_newest()->mutable_stamp(), complete);
  history.mutable_newest()->set_size(SizeAt(state, complete));
  const std::vector<std::string> tiers = TiersOfPins(manifest);
  for (int i = 0; i < manifest.pins_size(); ++i) {
    if (FromMessage(manifest.pins(i).stamp()) > complete) continue;
    spb::Pin& pin = *history.add_pins() = manifest.pins(i);
    pin.set_tier(tiers[i].empty() ? std::string(kBaseTier) : tiers[i]);
    pin.set_locked(IsLocked(manifest, pin));
  }
}

Status AddReadings(const spb::StreamState& state, const TableList& tables, std::int64_t time,
                   spb::History& history) {
  std::vector<spb::Point> readings;
  const auto add = [&](Stamp stamp, std::uint64_t size) {
    if (std::ranges::none_of(
            readings, [&](const auto& point) { return FromMessage(point.stamp()) == stamp; })) {
      Assign(readings.emplace_back().mutable_stamp(), stamp);
      readings.back().set_size(size);
    }
  };
  for (const spb::Run& run : state.runs()) {
    if (time < run.from() || time > run.to()) continue;
    ARK_ASSIGN(const Stamp stamp, StampAt(tables, run, time));
    add(stamp, SizeAt(state, stamp));
  }
  // A pin within the runs adds nothing to them.
  const Stamp horizon = FromMessage(state.runs(0).first());
  for (const spb::Pin& pin : history.pins()) {
    const Stamp stamp = FromMessage(pin.stamp());
    if (pin.time() == time && (stamp < horizon || readings.empty())) add(stamp, pin.size());
  }
  history.mutable_readings()->Add(readings.begin(), readings.end());
  return {};
}

}  // namespace ark
