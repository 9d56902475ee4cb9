#include "cli/history/against_live.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text/quantities.h"
#include "cli/session.h"
#include "cli/terminal.h"
#include "proto/agent/history_control.h"
#include "proto/history/cluster_history.h"
#include "restore/copy.h"

namespace ark {
namespace {

// Ascending, and without overlaps.
using Ranges = std::vector<ByteRange>;

constexpr Duration kSyncLimit = 600s;
constexpr Duration kStallLimit = 10s;
constexpr std::uint64_t kPieceBytes = 4 * kMiB;
// A range that the guest rewrites during each of these is given up on.
constexpr int kRoundsMax = 5;
constexpr std::size_t kListedMax = 100;

void Append(Ranges& ranges, ByteRange range) {
  if (range.length == 0) return;
  if (ranges.empty() || ranges.back().end() < range.offset) return ranges.push_back(range);
  ranges.back().length = std::max(ranges.back().end(), range.end()) - ranges.back().offset;
}

std::uint64_t Total(const Ranges& ranges) {
  std::uint64_t bytes = 0;
  for (const ByteRange& range : ranges) bytes += range.length;
  return bytes;
}

// Returns the parts of `ranges` within `cover`, and adds the others to `outside`.
Ranges Within(const Ranges& ranges, const Ranges& cover, Ranges& outside) {
  Ranges inside;
  for (const ByteRange& range : ranges) {
    std::uint64_t at = range.offset;
    for (auto part = std::ranges::upper_bound(cover, at, {}, &ByteRange::end);
         part != cover.end() && part->offset < range.end(); ++part) {
      const std::uint64_t begin = std::max(at, part->offset);
      if (begin > at) outside.push_back({at, begin - at});
      at = std::min(part->end(), range.end());
      Append(inside, {begin, at - begin});
    }
    if (at < range.end()) outside.push_back({at, range.end() - at});
  }
  return inside;
}

// Where either has data.
Task<Result<Ranges>> FindData(CopySource& a, CopySource& b, std::uint64_t size) {
  Ranges all;
  for (CopySource* source : {&a, &b}) {
    for (std::uint64_t at = 0; at < size;) {
      const ByteRange rest{at, size - at};
      ARK_CO_ASSIGN(const std::vector<Extent> extents, co_await source->Map(rest));
      for (const Extent& extent : extents) {
        if (extent.state == BlockState::kData) all.push_back(extent.range);
      }
      at = extents.back().range.end();
    }
  }
  std::ranges::sort(all, {}, &ByteRange::offset);
  Ranges united;
  for (const ByteRange& range : all) Append(united, range);
  co_return united;
}

Task<Result<Ranges>> FindDifferences(CopySource& a, CopySource& b, const Ranges& ranges) {
  ProgressBar bar("Comparing");
  const std::uint64_t total = Total(ranges);
  const Buffer ours = Buffer::Allocate(kPieceBytes);
  const Buffer theirs = Buffer::Allocate(kPieceBytes);
  Ranges different;
  std::uint64_t done = 0;
  for (const ByteRange& range : ranges) {
    for (std::uint64_t at = range.offset; at < range.end(); at += kPieceBytes) {
      const std::uint64_t length = std::min(kPieceBytes, range.end() - at);
      const Task<Status> first = a.Read(at, ours.bytes().first(length));
      const Task<Status> second = b.Read(at, theirs.bytes().first(length));
      ARK_CO_TRY(co_await first);
      ARK_CO_TRY(co_await second);
      for (std::uint64_t i = 0; i < length; i += kSectorBytes) {
        if (std::memcmp(ours.data() + i, theirs.data() + i, kSectorBytes) == 0) continue;
        Append(different, {at + i, kSectorBytes});
      }
      bar.Update(done += length, total);
    }
  }
  co_return different;
}

// A byte that differs from a point is excused only if the history shows that it has been written
// since. It is then compared with the next point.
class Comparison {
 public:
  Comparison(Session& session, std::string ark_dir, std::string name)
      : session_(session), ark_dir_(std::move(ark_dir)), name_(std::move(name)) {}

  Status Run() {
    ARK_ASSIGN(PointDescriptor point, Present());
    at = point.time;
    std::optional<Ranges> open;
    for (int round = 0; round < kRoundsMax && (!open || !open->empty()); ++round) {
      ARK_ASSIGN(const Ranges different, Compare(point, open));
      open.emplace();
      if (different.empty()) break;
      ARK_ASSIGN(const PointDescriptor next, Present());
      ARK_ASSIGN(const ClusterHistory history, LocateHistory(session_.manager(), name_));
      ARK_ASSIGN(const Ranges written, history.client.Diff(point, next));
      open = Within(different, written, wrong);
      point = next;
    }
    busy_bytes = Total(open.value_or(Ranges()));
    return {};
  }

  WallTime at;
  std::uint64_t compared_bytes = 0;
  std::uint64_t busy_bytes = 0;
  Ranges wrong;

 private:
  Result<PointDescriptor> Present() {
    // A catch-up is worth waiting for, but a full or dead store needs an operator.
    if (const auto report = QueryProtection(ark_dir_, name_);
        report && report->state == Protection::kStalled) {
      ARK_TRY(SyncVolume(ark_dir_, name_, kStallLimit));
    }
    ARK_ASSIGN(const WallTime time, SyncVolume(ark_dir_, name_, kSyncLimit));
    ARK_ASSIGN(const ClusterHistory history, LocateHistory(session_.manager(), name_));
    return history.client.Resolve(NameOf(time), history.live);
  }

  PointName NameOf(WallTime time) const {
    return {.volume = name_, .kind = PointName::Kind::kTime, .time = time};
  }

  // The whole disk, unless there are `ranges`.
  Result<Ranges> Compare(const PointDescriptor& point, std::optional<Ranges> ranges) {
    ARK_ASSIGN(const auto past, session_.OpenForReading(NameOf(point.time)));
    ARK_ASSIGN(const auto live, session_.OpenForReading({.volume = name_}));
    DeviceSource stored(*past);
    DeviceSource disk(*live);
    const std::uint64_t common = std::min(stored.size(), disk.size());
    if (!ranges) {
      ARK_ASSIGN(ranges, RunTask(session_.reactor(), FindData(stored, disk, common)));
      compared_bytes = Total(*ranges);
    }
    Ranges cut_off;
    ranges = Within(*ranges, {{0, common}}, cut_off);
    ARK_ASSIGN(Ranges different,
               RunTask(session_.reactor(), FindDifferences(stored, disk, *ranges)));
    Append(different, {common, std::max(stored.size(), disk.size()) - common});
    return different;
  }

  Session& session_;
  std::string ark_dir_;
  std::string name_;
};

Result<std::vector<std::string>> ProtectedVolumes(ManagerClient& manager) {
  ARK_ASSIGN(const v1::VolumeList list, manager.Call(manager_rpc::kListVolumes, {}));
  std::vector<std::string> names;
  for (const v1::VolumeRecord& volume : list.volumes()) {
    if (volume.protect()) names.push_back(volume.name());
  }
  return names;
}

std::string Verdict(const std::string& name, const Comparison& found) {
  std::string text = fmt::format("{}@{} ", name, FormatTime(found.at));
  if (!found.wrong.empty()) {
    return text + fmt::format("DIFFERS from the disk in {}, first at offset {}.\n",
                              FormatSize(Total(found.wrong)), found.wrong.front().offset);
  }
  text += fmt::format("equals the disk ({} of data)", FormatSize(found.compared_bytes));
  if (found.busy_bytes > 0) {
    text +=
        fmt::format(", but for {} that the guest keeps rewriting", FormatSize(found.busy_bytes));
  }
  return text + ".\n";
}

}  // namespace

Status VerifyAgainstLive(Invocation& call, std::vector<std::string> names) {
  ARK_ASSIGN(const auto session, Session::Start(call.ark_dir()));
  if (names.front().empty()) {
    ARK_ASSIGN(names, ProtectedVolumes(session->manager()));
  }
  Json volumes = Json::Array();
  std::string text;
  std::uint64_t lost = 0;
  for (const std::string& volume : names) {
    Comparison found(*session, call.ark_dir(), volume);
    if (const Status ran = found.Run(); !ran) {
      return ran.error().While(fmt::format("cannot compare volume '{}' with its history", volume));
    }
    Json ranges = Json::Array();
    for (std::size_t i = 0; i < std::min(found.wrong.size(), kListedMax); ++i) {
      ranges.Push(
          Json::Object({{"offset", found.wrong[i].offset}, {"length", found.wrong[i].length}}));
    }
    volumes.Push(Json::Object({{"name", volume},
                               {"at", found.at},
                               {"compared", found.compared_bytes},
                               {"busy", found.busy_bytes},
                               {"different", ranges}}));
    text += Verdict(volume, found);
    lost += found.wrong.size();
  }
  call.Report(Json::Object({{"repaired", 0}, {"lost", lost}, {"volumes", volumes}}),
              names.empty() ? "No volume keeps a history." : text);
  if (lost == 0) return {};
  return Error(ErrorCode::kCorrupt,
               "a history differs from its disk; export the disk while it is idle, then run 'ark "
               "scrub --wait' and 'ark verify'");
}

}  // namespace ark
