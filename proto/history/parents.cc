// The pins that keep a point for as long as a restored volume reads from it.

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "proto/history/history.h"
#include "proto/history/survey.h"

namespace ark {
namespace {

// Then the time of the pinning in Unix seconds, a dot, and a random number.
constexpr std::string_view kPrefix = "ark-restore.";

}  // namespace

bool IsParentPin(std::string_view snapshot) { return snapshot.starts_with(kPrefix); }

std::string NewParentPin(WallTime now, std::uint64_t random) {
  return fmt::format("{}{}.{:016x}", kPrefix, now.time_since_epoch() / 1s, random);
}

WallTime TimeOfParentPin(std::string_view pin) {
  std::uint32_t seconds = 0;
  std::from_chars(pin.data() + kPrefix.size(), pin.data() + pin.size(), seconds);
  return WallTime(seconds * 1s);
}

Status HistoryClient::PinParent(const PointDescriptor& point, const std::string& pin) const {
  ARK_ASSIGN(const Survey survey, Ask(QueryFor(point.name, {})));
  const VolumeFacts wanted{.cluster = point.cluster, .volume = point.volume, .name = point.name};
  ARK_ASSIGN(const SurveyedVolume* volume, NewestVolume(survey, wanted));
  const std::uint64_t id = NewKeepId();
  for (std::uint32_t lane = 0; lane < point.lanes.size(); ++lane) {
    spb::KeepRequest request;
    *request.mutable_key() = ToMessage(HistoryKey{point.cluster, point.volume, lane});
    request.mutable_add_snapshot()->set_snapshot(pin);
    request.mutable_add_snapshot()->set_id(id);
    request.mutable_add_snapshot()->set_time(NanosOf(point.time));
    Assign(request.mutable_add_snapshot()->mutable_stamp(), point.lanes[lane].stamp);
    Status pinned = Error(ErrorCode::kOutOfRange, "no store holds it any more");
    for (const HistoryCopy& copy : volume->lanes.at(lane)) {
      if (!Holds(copy.history, point.lanes[lane].stamp)) continue;
      if (Status kept = copy.store->Keep(request); !pinned) pinned = std::move(kept);
    }
    if (!pinned) return pinned.error().While("pinning the point");
  }
  return {};
}

Result<PointDescriptor> HistoryClient::ResolveParent(const std::string& name,
                                                     const std::string& pin) const {
  PointName point{.volume = name, .kind = PointName::Kind::kSnapshot, .snapshot = pin};
  if (auto found = Resolve(point, {})) return found;
  // The volume may have been renamed.
  point.volume.clear();
  auto found = Resolve(point, {});
  if (!found.Is(ErrorCode::kNotFound)) return found;
  ARK_ASSIGN(const Survey survey, Ask({}));
  if (!survey.silent.empty()) return Error(ErrorCode::kUnavailable, survey.silent.front());
  return Error(ErrorCode::kNotFound,
               fmt::format("the stores have lost that point of '{}'; run 'ark verify'", name));
}

Status HistoryClient::ReleaseParents(const std::function<bool(const std::string&)>& unused) const {
  ARK_ASSIGN(const Survey survey, Ask({}));
  Status outcome;
  if (!survey.silent.empty()) outcome = Error(ErrorCode::kUnavailable, survey.silent.front());
  const auto release = [&](const HistoryCopy& copy) {
    for (const spb::Pin& pin : copy.history.pins()) {
      if (!IsParentPin(pin.snapshot()) || !unused(pin.snapshot())) continue;
      spb::KeepRequest request;
      *request.mutable_key() = ToMessage(KeyOf(copy.history.facts(), copy.history.lane()));
      request.set_remove_snapshot(pin.snapshot());
      if (Status removed = copy.store->Keep(request); outcome) outcome = std::move(removed);
    }
  };
  for (const SurveyedVolume& volume : survey.volumes) {
    for (const LaneCopies& copies : volume.lanes) std::ranges::for_each(copies, release);
  }
  return outcome;
}

}  // namespace ark
