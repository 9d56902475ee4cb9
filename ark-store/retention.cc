#include "ark-store/retention.h"

#include <algorithm>
#include <map>
#include <set>

#include "ark-store/keeps.h"
#include "ark-store/readings.h"
#include "ark-store/stream_state.h"
#include "proto/history/messages.h"

namespace ark {
namespace {

constexpr int kSamplesMax = 256;
constexpr int kRepeatsMax = 256;
// Times that people must be able to name are whole microseconds, which survive floating point.
constexpr std::int64_t kMicrosecond = 1000;
// A large layer is rewritten once the layers above it have this share of its size.
constexpr std::uint64_t kRewriteShare = 8;
constexpr std::size_t kSmallLayersMax = 4;

Stamp HorizonOf(const spb::StreamState& state) { return FromMessage(state.runs(0).first()); }

bool IsHeld(const spb::Manifest& manifest, std::int64_t time) {
  return std::ranges::any_of(manifest.holds(), [&](const spb::Hold& hold) {
    return hold.since() == 0 || time >= hold.since();
  });
}

// Whether time passing could ever free anything short of the whole history.
bool HasOlderStates(const spb::Manifest& manifest, const spb::StreamState& state, Stamp newest) {
  return newest != HorizonOf(state) || std::ranges::any_of(manifest.pins(), [&](const auto& pin) {
           return !IsSnapshot(pin) && FromMessage(pin.stamp()) != newest;
         });
}

// The multiples of `interval` from `from` until before `to`: the first, and the last `count`.
void AddSlots(const RetentionTier& tier, std::int64_t from, std::int64_t to,
              std::set<std::int64_t>& slots) {
  const std::int64_t interval = tier.interval.count();
  if (from < 0 || to <= from || to > INT64_MAX - interval) return;
  const std::int64_t first = (from + interval - 1) / interval;
  const std::int64_t last = (to - 1) / interval;
  if (first > last) return;
  slots.insert(first * interval);
  for (auto n = std::max(first, last + 1 - tier.count); n <= last; ++n) slots.insert(n * interval);
}

// Pins the run's point for each slot from its start until before `end`. A slot in the gap behind
// the run gets the run's last point.
Status PinSlots(spb::Manifest& manifest, const TableList& tables, const spb::Run& run,
                std::int64_t end) {
  std::set<std::int64_t> slots;
  for (const RetentionTier& tier : PolicyOf(manifest).tiers) {
    AddSlots(tier, run.from(), std::min(end, run.to() + 1), slots);
    const std::int64_t interval = tier.interval.count();
    AddSlots(tier, run.to() + 1, std::min(end, run.to() + 1 + interval), slots);
  }
  std::set<std::int64_t> taken;
  for (const spb::Pin& pin : manifest.pins()) {
    if (!IsSnapshot(pin)) taken.insert(pin.slot());
  }
  for (const std::int64_t slot : slots) {
    if (taken.contains(slot)) continue;
    spb::Pin pin;
    pin.set_slot(slot);
    pin.set_time(std::max(run.from(), std::min(slot, run.to() - run.to() % kMicrosecond)));
    ARK_ASSIGN(const Stamp stamp, StampAt(tables, run, pin.time()));
    Assign(pin.mutable_stamp(), stamp);
    pin.set_size(SizeAt(manifest.state(), stamp));
    const auto sample = std::ranges::find_if(manifest.samples(), [&](const spb::AgeSample& s) {
      return std::pair(FromMessage(s.stamp()), s.time()) >= std::pair(stamp, pin.time());
    });
    pin.set_age(sample == manifest.samples().end() ? manifest.age() : sample->age());
    InsertPin(manifest, std::move(pin));
  }
  return {};
}

// Drops what describes only moments that are gone.
void TrimState(spb::Manifest& manifest) {
  spb::StreamState& state = *manifest.mutable_state();
  std::int64_t oldest = INT64_MAX;
  for (const spb::Run& run : state.runs()) oldest = std::min(oldest, run.from());
  for (const spb::Pin& pin : manifest.pins()) {
    if (!IsSnapshot(pin)) oldest = std::min(oldest, pin.time());
  }
  int gone = 0;
  const int closed_gaps = state.gaps_size() - (state.position().in_gap() ? 1 : 0);
  const auto is_over = [oldest](const auto& stretch) { return stretch.to() <= oldest; };
  while (gone < closed_gaps && is_over(state.gaps(gone)) &&
         std::ranges::all_of(state.gaps(gone).shown(), is_over)) {
    ++gone;
  }
  state.mutable_gaps()->DeleteSubrange(0, gone);
  EraseIf(state.mutable_activity(), is_over);
  gone = 0;
  while (gone + 1 < state.sizes_size() &&
         FromMessage(state.sizes(gone + 1).stamp()) <= HorizonOf(state)) {
    ++gone;
  }
  state.mutable_sizes()->DeleteSubrange(0, gone);
}

// Another disk of the group may hold only the first showing of a time, so one that is left with the
// second must go on refusing that time. The horizon is about to move to `time` in the run `target`.
void NoteExpiringRepeats(spb::StreamState& state, int target, std::int64_t time) {
  spb::Gap gap;
  for (int old = 0; old <= target; ++old) {
    const spb::Run& expiring = state.runs(old);
    for (int kept = std::max(target, old + 1); kept < state.runs_size(); ++kept) {
      const spb::Run& staying = state.runs(kept);
      const std::int64_t from = std::max(expiring.from(), kept == target ? time : staying.from());
      const std::int64_t to = std::min(old == target ? time - 1 : expiring.to(), staying.to());
      if (from > to || FromMessage(expiring.first()) == FromMessage(staying.last())) continue;
      // Every run may repeat every other. Widening a stretch only refuses more times.
      const bool widen = gap.shown_size() == kRepeatsMax;
      spb::Stretch& shown = widen ? *gap.mutable_shown()->rbegin() : *gap.add_shown();
      shown.set_from(widen ? std::min(shown.from(), from - 1) : from - 1);
      shown.set_to(widen ? std::max(shown.to(), to + 1) : to + 1);
    }
  }
  if (gap.shown().empty()) return;
  gap.set_from(time);
  gap.set_to(time);
  // In front, since the last gap may be open.
  *state.add_gaps() = std::move(gap);
  for (int i = state.gaps_size() - 1; i > 0; --i) state.mutable_gaps()->SwapElements(i, i - 1);
}

// The agent that finds the gap cannot know why there is one.
void NoteResumption(spb::Manifest& manifest) {
  const spb::StreamState& state = manifest.state();
  EraseIf(manifest.mutable_resumed(), [&](std::int64_t time) {
    return std::ranges::count(state.gaps(), time, &spb::Gap::from) == 0;
  });
  manifest.add_resumed(state.position().time());
}

Stamp OldestSegmentEnd(const spb::Manifest& manifest, Stamp limit) {
  for (const spb::TableInfo& table : manifest.tables()) {
    const Stamp highest = FromMessage(table.highest());
    if (table.layer() || table.inherited() || highest <= FromMessage(manifest.merged())) continue;
    limit = std::min(limit, highest);
  }
  return limit;
}

spb::Merge MergeOf(Stamp after, Stamp through) {
  spb::Merge merge;
  Assign(merge.mutable_after(), after);
  Assign(merge.mutable_through(), through);
  return merge;
}

struct LayerSize {
  std::uint64_t touched_bytes = 0;
  std::uint64_t written_bytes = 0;
};
using Layers = std::map<Stamp, LayerSize>;

// No point lies between these layers, so together they hold what one would.
std::optional<spb::Merge> PlanJoin(const Layers& all, Stamp after, Stamp through) {
  const Layers layers(all.upper_bound(after), all.upper_bound(through));
  if (layers.size() < 2) return std::nullopt;
  std::uint64_t above = 0;
  for (auto layer = std::next(layers.begin()); layer != layers.end(); ++layer) {
    above += layer->second.touched_bytes;
  }
  const auto& [lowest, size] = *layers.begin();
  if (above >= size.written_bytes / kRewriteShare) return MergeOf(after, through);
  if (layers.size() > kSmallLayersMax) return MergeOf(lowest, through);
  return std::nullopt;
}

}  // namespace

RetentionPolicy PolicyOf(const spb::Manifest& manifest) {
  auto policy = ParsePolicy(manifest.policy());
  // A policy that cannot be read may come from a newer program: expire nothing.
  if (!policy) return {.continuous = Duration::max() / 4};
  policy->lock = Duration(manifest.lock());
  policy->continuous = std::max(policy->continuous, policy->lock);
  return std::move(*policy);
}

Duration ExpiryStep(const RetentionPolicy& policy) {
  const Duration step = std::max<Duration>(policy.continuous / 4, 1s);
  return policy.tiers.empty() ? step : std::min(step, policy.tiers.front().interval);
}

void TakeFacts(spb::Manifest& manifest, const spb::Facts& facts) {
  if (manifest.facts().policy() == kNoPolicy && facts.policy() != kNoPolicy) {
    NoteResumption(manifest);
  }
  *manifest.mutable_facts() = facts;
  if (facts.removed() != 0 && !manifest.has_removed_at_age()) {
    manifest.set_removed_at_age(manifest.age());
  }
  if (facts.policy() == kNoPolicy) return;
  manifest.set_policy(facts.policy());
  if (const auto policy = ParsePolicy(facts.policy())) {
    manifest.set_lock(std::max<std::int64_t>(manifest.lock(), policy->lock.count()));
  }
}

void DropPinsPast(spb::Manifest& manifest, Stamp stamp) {
  const auto past = [&](const auto& item) { return FromMessage(item.stamp()) > stamp; };
  EraseIf(manifest.mutable_pins(), past);
  EraseIf(manifest.mutable_samples(), past);
}

void TakeSample(spb::Manifest& manifest, const spb::StreamState& state) {
  auto& samples = *manifest.mutable_samples();
  const spb::Position& at = state.position();
  if (!samples.empty() && samples.rbegin()->time() == at.time() &&
      FromMessage(samples.rbegin()->stamp()) == FromMessage(at.complete())) {
    return;
  }
  if (samples.size() >= kSamplesMax) {
    // A moment is as old as the first sample behind it, so thinning only delays its expiry.
    const std::int64_t spacing = (manifest.age() - samples[0].age()) / (kSamplesMax / 2) + 1;
    std::int64_t next_age = 0;
    EraseIf(&samples, [&](const spb::AgeSample& sample) {
      if (sample.age() < next_age) return true;
      next_age = sample.age() + spacing;
      return false;
    });
  }
  spb::AgeSample& sample = *samples.Add();
  sample.set_age(manifest.age());
  sample.set_time(at.time());
  *sample.mutable_stamp() = at.complete();
}

bool ShouldSaveAge(const spb::Manifest& manifest, const spb::StreamState& state,
                   std::int64_t saved_age) {
  const Duration unsaved(manifest.age() - saved_age);
  return unsaved >= 500ms &&
         (manifest.has_removed_at_age() ||
          HasOlderStates(manifest, state, FromMessage(state.position().complete()))) &&
         unsaved >= PolicyOf(manifest).continuous / 16;
}

std::optional<spb::AgeSample> DueHorizon(const spb::Manifest& manifest,
                                         const spb::StreamState& state) {
  if (manifest.samples().empty()) return std::nullopt;
  const RetentionPolicy policy = PolicyOf(manifest);
  const std::int64_t limit = manifest.age() - policy.continuous.count();
  if (manifest.samples(0).age() > limit - ExpiryStep(policy).count()) return std::nullopt;
  std::optional<spb::AgeSample> due;
  for (const spb::AgeSample& sample : manifest.samples()) {
    if (sample.age() > limit || IsHeld(manifest, sample.time())) break;
    due = sample;
  }
  if (due && !HasOlderStates(manifest, state, FromMessage(due->stamp()))) return std::nullopt;
  return due;
}

Status AdvanceHorizon(spb::Manifest& manifest, const TableList& tables, const spb::AgeSample& to) {
  auto& runs = *manifest.mutable_state()->mutable_runs();
  const auto target = std::ranges::find_if(runs, [&](const spb::Run& run) {
    return Covers(run, FromMessage(to.stamp())) && run.from() <= to.time() && to.time() <= run.to();
  });
  // A crash may have taken the tick that the sample saw.
  if (target != runs.end()) {
    for (auto run = runs.begin(); run != target; ++run) {
      ARK_TRY(PinSlots(manifest, tables, *run, std::max(run->to() + 1, std::next(run)->from())));
    }
    ARK_TRY(PinSlots(manifest, tables, *target, to.time()));
    if (!manifest.facts().group().empty()) {
      NoteExpiringRepeats(*manifest.mutable_state(), static_cast<int>(target - runs.begin()),
                          to.time());
    }
    target->set_from(to.time());
    *target->mutable_first() = to.stamp();
    runs.erase(runs.begin(), target);
  }
  EraseIf(manifest.mutable_samples(), [&](const auto& sample) { return sample.age() <= to.age(); });
  DropExpiredPins(manifest);
  TrimState(manifest);
  return {};
}

std::vector<std::string> TiersOfPins(const spb::Manifest& manifest) {
  std::vector<std::string> tiers(static_cast<std::size_t>(manifest.pins_size()));
  if (tiers.empty()) return tiers;
  const RetentionPolicy policy = PolicyOf(manifest);
  std::vector<std::uint32_t> ranks(policy.tiers.size());
  int oldest_kept = manifest.pins_size();
  for (int i = manifest.pins_size() - 1; i >= 0; --i) {
    const spb::Pin& pin = manifest.pins(i);
    if (IsSnapshot(pin)) {
      tiers[i] = kSnapshotTier;
      continue;
    }
    const Duration age(manifest.age() - pin.age());
    for (std::size_t t = 0; t < ranks.size(); ++t) {
      const RetentionTier& tier = policy.tiers[t];
      if (pin.slot() % tier.interval.count() != 0) continue;
      // A clock that jumps ahead makes many slots at once, but makes no point any older.
      const bool young = age < policy.continuous + (tier.count - 1) * tier.interval;
      if ((ranks[t]++ < tier.count || young) && tiers[i].empty()) tiers[i] = tier.name;
    }
    if (!tiers[i].empty()) oldest_kept = i;
  }
  // The newest point that has outlived the tiers is the base.
  bool has_base = policy.tiers.empty();
  for (int i = manifest.pins_size() - 1; i >= 0; --i) {
    const spb::Pin& pin = manifest.pins(i);
    if (!tiers[i].empty()) continue;
    const bool is_base = i < oldest_kept && !std::exchange(has_base, true);
    if (is_base || IsHeld(manifest, pin.time()) || IsLocked(manifest, pin)) {
      tiers[i] = kBaseTier;
    }
  }
  return tiers;
}

void DropExpiredPins(spb::Manifest& manifest) {
  const std::vector<std::string> tiers = TiersOfPins(manifest);
  auto tier = tiers.begin();
  EraseIf(manifest.mutable_pins(), [&](const spb::Pin& /*pin*/) { return (tier++)->empty(); });
}

bool HasExpired(const spb::Manifest& manifest) {
  if (!manifest.has_removed_at_age() || !manifest.holds().empty() ||
      std::ranges::any_of(manifest.pins(), IsSnapshot)) {
    return false;
  }
  const RetentionPolicy policy = PolicyOf(manifest);
  Duration span = policy.continuous;
  for (const RetentionTier& tier : policy.tiers) {
    span = std::max(span, policy.continuous + tier.count * tier.interval);
  }
  // An import that was abandoned never had a name to be found by.
  if (manifest.facts().staged()) span = policy.lock;
  return Duration(manifest.age() - manifest.removed_at_age()) >= span;
}

std::optional<spb::Merge> PlanMerge(const spb::Manifest& manifest, const spb::StreamState& state,
                                    bool tight) {
  const Stamp merged = FromMessage(manifest.merged());
  const Stamp horizon = HorizonOf(state);
  if (horizon == Stamp{}) return std::nullopt;
  std::set<Stamp> points{horizon};
  for (const spb::Pin& pin : manifest.pins()) {
    points.insert(std::min(FromMessage(pin.stamp()), horizon));
  }
  Layers layers;
  for (const spb::TableInfo& table : manifest.tables()) {
    // What was inherited counts as the lowest layer, so it stays shared until much has changed.
    const Stamp highest = table.inherited() ? Stamp{WriterEpoch(manifest.facts().first_epoch()), 0}
                                            : FromMessage(table.highest());
    if (table.layer() || table.inherited()) {
      layers[highest].touched_bytes += table.touched_bytes();
      layers[highest].written_bytes += table.written_bytes();
    }
  }
  // Joining comes first, as that is what frees space.
  Stamp after{};
  for (const Stamp point : points) {
    if (point > merged && !tight) break;
    if (auto join = PlanJoin(layers, after, std::min(point, merged))) return join;
    if (point >= merged) break;
    after = point;
  }
  if (merged >= horizon) return std::nullopt;
  const Stamp next_point = *points.upper_bound(merged);
  return MergeOf(merged, tight ? OldestSegmentEnd(manifest, next_point) : next_point);
}

bool SpansSegments(const spb::Manifest& manifest, const spb::Merge& merge) {
  const Stamp through = FromMessage(merge.through());
  return OldestSegmentEnd(manifest, through) < through;
}

}  // namespace ark
