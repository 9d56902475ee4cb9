#pragma once

// Combines the answers of all stores into one history for each name.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/text/names.h"
#include "proto/history/store_api.h"

namespace ark {

struct Survey;

// Both ends are included in a range, and neither in a gap.
struct TimeRange {
  WallTime from{};
  WallTime to{};
  friend bool operator==(const TimeRange&, const TimeRange&) = default;
};

struct TimelineGap {
  WallTime from{};
  WallTime to{};
  std::string reason{};
};

struct TimelinePoint {
  WallTime at{};
  std::string tier{};      // "snapshot", "base", or the policy's name for the tier.
  std::string snapshot{};  // Its name.
};

struct TimelineHold {
  std::string tag{};
  std::optional<WallTime> since{};
};

struct TimelineActivity {
  TimeRange time{};
  std::uint64_t written_bytes = 0;
  std::uint64_t stored_bytes = 0;  // After compression.
};

// Of every volume that held a name. The lists ascend in time.
struct Timeline {
  std::string name{};
  std::vector<TimeRange> ranges{};
  std::vector<TimelineGap> gaps{};
  std::vector<TimelinePoint> points{};
  std::vector<TimelineHold> holds{};
  std::vector<TimelineActivity> activity{};
  std::uint64_t stored_bytes = 0;  // Of one copy.
  Duration lock{};
  // When the first of its stores will be full, if they go on growing as they did in the last hour.
  std::optional<Duration> full_in{};
  // These describe the newest of the volumes.
  VolumeFacts facts{};
  std::uint64_t size = 0;
  WallTime newest{};  // The time of the newest point.
  bool in_gap = false;
  // Stores that did not answer, or that cannot take more of this history.
  std::vector<std::string> warnings{};
};

// A restored volume keeps its parent point by a snapshot with such a name, which people never see.
bool IsParentPin(std::string_view snapshot);
std::string NewParentPin(WallTime now, std::uint64_t random);
WallTime TimeOfParentPin(std::string_view pin);

// Every call blocks, and does without the stores that do not answer.
//
// `live` is the manager's record of the volume that has the name now, read just before the call.
// Without it (the manager is away, or the volume was removed) the answers are as true, but a
// detached volume's range may end a little earlier.
class HistoryClient {
 public:
  using Live = std::optional<VolumeFacts>;

  // Asks these one after the other, on the calling thread.
  explicit HistoryClient(std::vector<std::shared_ptr<StoreApi>> stores)
      : stores_(std::move(stores)) {}
  // Asks the stores at these gRPC addresses, all at once. Those that the manager calls `down` are
  // asked too, but are waited for only if the others lack some of the history.
  static HistoryClient Connect(const std::vector<std::string>& addresses,
                               const std::vector<std::string>& down = {});

  // One for each name that has a history, without activity.
  Result<std::vector<Timeline>> List() const;
  // Each group's disks, as the stores last heard of them: in the newest cluster that had the group,
  // and those that were removed only if all were.
  Result<std::map<std::string, std::vector<std::string>>> Groups() const;
  // None if `name` is that of a history, or of no group.
  Result<std::vector<std::string>> MembersOf(const std::string& name) const;
  // kNotFound if no store knows the name; kUnavailable if none answers.
  Result<Timeline> GetTimeline(const std::string& name, const Live& live) const;
  // Never rounds: a time outside the history, in a gap or shown twice by the clock is kOutOfRange,
  // with its neighbours named. kLive counts as kLatest.
  Result<PointDescriptor> Resolve(const PointName& point, const Live& live) const;
  // Returns once some home of each lane, or with `everywhere` each one that answers, holds a point
  // with every change up to `stamp`. kTimedOut otherwise.
  Status WaitForStamp(const VolumeFacts& live, Stamp stamp, Duration limit,
                      bool everywhere = false) const;

  // These four act at every home that answers, and need one in each lane. An existing snapshot's
  // name is kExists, and an unknown snapshot or hold kNotFound.
  //
  // Waits until `time` is a point, and names it. Give all disks of a group the same time, in whole
  // microseconds. After a failure there is no such snapshot. Of a time that the clock showed more
  // than once, `reading` picks one, counting from 1; zero picks the last.
  Status CreateSnapshot(const VolumeFacts& live, const std::string& snapshot, WallTime time,
                        Duration limit, int reading = 0) const;
  Status RemoveSnapshot(const std::string& name, const std::string& snapshot) const;
  Status CreateHold(const std::string& name, const TimelineHold& hold, const Live& live) const;
  Status ReleaseHold(const std::string& name, const std::string& tag) const;

  // Pins the point at each home that holds it, and needs one in each lane.
  Status PinParent(const PointDescriptor& point, const std::string& pin) const;
  // `name` is the one that the volume had then.
  Result<PointDescriptor> ResolveParent(const std::string& name, const std::string& pin) const;
  // Removes the pins that are `unused`. Fails if some store may still have one.
  Status ReleaseParents(const std::function<bool(const std::string&)>& unused) const;

  // Ascending ranges outside which two points of one volume are the same.
  Result<std::vector<ByteRange>> Diff(const PointDescriptor& a, const PointDescriptor& b) const;

 private:
  Result<Survey> Ask(const spb::QueryRequest& query) const;

  std::vector<std::shared_ptr<StoreApi>> stores_;
  // The same with little patience for those that are down. Empty if none or all are.
  std::vector<std::shared_ptr<StoreApi>> hasty_stores_;
  bool remote_ = false;
};

}  // namespace ark
