// ark bisect

#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <map>
#include <tuple>

#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/recovery/foreground.h"
#include "cli/recovery/instant.h"
#include "cli/terminal.h"
#include "proto/agent/history_control.h"
#include "proto/control/manager_client.h"
#include "proto/history/cluster_history.h"
#include "restore/bisection.h"
#include "restore/subprocess.h"

namespace ark {
namespace {

// As for `git bisect run`.
constexpr int kSkipStatus = 125;
constexpr int kFirstAbortStatus = 128;
// For the stores to take the newest writes. Without them the search ends a little earlier.
constexpr Duration kSyncLimit = 2s;

// By the name of the volume, or of each disk of the group.
using Histories = std::map<std::string, ClusterHistory>;

// Runs the user's check on moments of one volume or group.
class Checker {
 public:
  Checker(const Invocation& call, const Histories& disks, std::string volume)
      : call_(call), disks_(disks), volume_(std::move(volume)) {}

  int checks() const { return checks_; }

  Result<WallTime> Resolve(PointName point) const {
    WallTime earliest = WallTime::max();
    for (const auto& [name, history] : disks_) {
      point.volume = name;
      ARK_ASSIGN(const PointDescriptor resolved, history.client.Resolve(point, history.live));
      earliest = std::min(earliest, resolved.time);
    }
    return earliest;
  }

  Result<Verdict> Check(WallTime time) {
    const PointName point{.volume = volume_, .kind = PointName::Kind::kTime, .time = time};
    // A clock that stepped back can make a moment inside a range ambiguous.
    const Result<WallTime> before = Resolve(point);
    if (before.Is(ErrorCode::kOutOfRange)) return Verdict::kSkip;
    ARK_TRY(before);
    ARK_ASSIGN(const Verdict verdict, Run(point));
    // A check that failed because the stores went away says nothing about the disk.
    if (verdict == Verdict::kBad) ARK_TRY(Resolve(point));
    const char* word = verdict == Verdict::kGood ? "good" : "bad";
    Note(fmt::format("Check {}: {} is {}", ++checks_, FormatTime(time),
                     verdict == Verdict::kSkip ? "skipped" : word));
    return verdict;
  }

 private:
  Result<Verdict> Run(const PointName& point) const {
    const Error interrupted(ErrorCode::kIo, "the search was interrupted");
    if (Interrupted()) return interrupted;
    ARK_ASSIGN(const int status,
               RunInForeground(call_.All("COMMAND"),
                               {"ARK_POINT=" + FormatPoint(point), "ARK_DIR=" + call_.ark_dir()}));
    if (Interrupted()) return interrupted;
    if (!WIFEXITED(status) || WEXITSTATUS(status) >= kFirstAbortStatus) {
      return Error(ErrorCode::kIo,
                   fmt::format("the check of {} {}, which ends the search. It must exit with 0 for "
                               "good, 125 to skip, or another status below 128 for bad",
                               FormatPoint(point), DescribeExit(status)));
    }
    if (WEXITSTATUS(status) == kSkipStatus) return Verdict::kSkip;
    return WEXITSTATUS(status) == 0 ? Verdict::kGood : Verdict::kBad;
  }

  const Invocation& call_;
  const Histories& disks_;
  std::string volume_;
  int checks_ = 0;
};

struct Question {
  std::string volume;
  std::optional<PointName> good;
  PointName bad;
  Duration resolution;
};

Result<Question> ReadQuestion(Invocation& call) {
  Question question{};
  ARK_ASSIGN(question.volume, call.Name("NAME"));
  const auto point = [&, now = TimeContext::Current()](std::string_view option) {
    return call.AsUsage(ParsePoint(question.volume + "@" + call.Text(option), now));
  };
  if (call.Has("--good")) {
    ARK_ASSIGN(question.good, point("--good"));
  }
  ARK_ASSIGN(question.bad, point("--bad"));
  ARK_ASSIGN(question.resolution, call.Interval("--resolution"));
  if (question.resolution < 1ms) return call.WrongUsage("--resolution must be at least 1ms");
  return question;
}

// A check that disagrees with the user at either end is broken, or is looking for something else.
Status CheckEnds(Checker& checker, std::optional<WallTime> good, WallTime bad) {
  if (good && *good >= bad) {
    return Error(ErrorCode::kInvalid, fmt::format("--good ({}) must be earlier than --bad ({})",
                                                  FormatTime(*good), FormatTime(bad)));
  }
  ARK_ASSIGN(const Verdict last, checker.Check(bad));
  if (last == Verdict::kGood) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("the check passes at {}, so there is nothing to find. Name a moment "
                             "at which it fails with --bad",
                             FormatTime(bad)));
  }
  if (!good) return {};
  ARK_ASSIGN(const Verdict first, checker.Check(*good));
  if (first != Verdict::kBad) return {};
  return Error(ErrorCode::kInvalid,
               fmt::format("the check fails even at --good ({}). Mend the check, name another "
                           "moment, or leave --good out",
                           FormatTime(*good)));
}

Status Conclude(const Invocation& call, const Question& question, const Bisection& search,
                int checks) {
  const std::optional<WallTime> good = search.last_good();
  const WallTime bad = search.first_bad();
  if (!good) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("none of {} moments of '{}' passed the check. See that the check "
                             "works, or name a good moment with --good",
                             checks, question.volume));
  }
  if (!search.conclusive()) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("'{}' went bad between {} and {}, but the check skipped every moment "
                             "that was tried between them",
                             question.volume, FormatTime(*good), FormatTime(bad)));
  }
  if (bad - *good > question.resolution) {
    Note(fmt::format("The history has no point between these two; see 'ark timeline {}'.",
                     question.volume));
  }
  const std::string point = fmt::format("{}@{}", question.volume, FormatTime(*good));
  call.Report(Json::Object(
                  {{"last_good", *good}, {"first_bad", bad}, {"point", point}, {"checks", checks}}),
              fmt::format("Last good: {}\nFirst bad: {}\nTo get it back: ark restore {} NEWNAME",
                          FormatTime(*good), FormatTime(bad), point));
  return {};
}

Status Search(const Invocation& call, const Question& question, const Histories& disks) {
  Checker checker(call, disks, question.volume);
  std::optional<WallTime> good;
  if (question.good) {
    ARK_ASSIGN(good, checker.Resolve(*question.good));
  }
  ARK_ASSIGN(const WallTime bad, checker.Resolve(question.bad));
  // A moment that another disk lacks is skipped.
  const auto& [first, history] = *disks.begin();
  ARK_ASSIGN(const Timeline timeline, history.client.GetTimeline(first, history.live));
  ARK_TRY(CheckEnds(checker, good, bad));
  Bisection search(timeline, good, bad, question.resolution);
  while (const std::optional<WallTime> time = search.Next()) {
    ARK_ASSIGN(const Verdict verdict, checker.Check(*time));
    search.Record(*time, verdict);
  }
  return Conclude(call, question, search, checker.checks());
}

Status Bisect(Invocation& call) {
  ARK_ASSIGN(const Question question, ReadQuestion(call));
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(std::set<std::string> names, MembersOf(manager, question.volume));
  if (names.empty()) names.insert(question.volume);
  for (const std::string& name : names) std::ignore = SyncVolume(call.ark_dir(), name, kSyncLimit);
  Histories disks;
  for (const std::string& name : names) {
    ARK_ASSIGN(ClusterHistory history, LocateHistory(manager, name));
    disks.emplace(name, std::move(history));
  }

  CatchInterrupts();
  const TimelineHold hold{.tag = fmt::format("bisect-{}", getpid())};
  Status held;
  for (const auto& [name, history] : disks) {
    if (held) held = history.client.CreateHold(name, hold, history.live);
  }
  if (held.Is(ErrorCode::kDenied)) {
    Note(fmt::format("Searching without a hold, so the oldest points may expire meanwhile ({}).",
                     held.error().message()));
    return Search(call, question, disks);
  }
  const Status outcome = held ? Search(call, question, disks) : held;
  for (const auto& [name, history] : disks) {
    const Status released = history.client.ReleaseHold(name, hold.tag);
    if (!held || released) continue;
    Note(fmt::format("The history is still held ({}). Run: ark hold release {} {}",
                     released.error().message(), name, hold.tag));
  }
  return outcome;
}

const CommandFamily kFamily(Section::kHistory, [] {
  return std::vector<Command>{
      {"bisect",
       "Find the last moment that passes your check",
       Bisect,
       {Argument("NAME", "A volume or group"),
        Option("--good", "WHEN", "A moment that passes; by default one is searched for"),
        Option("--bad", "WHEN", "A later moment that fails").Default("latest"),
        Option("--resolution", "DURATION", "How close the answer must be").Default("1s"),
        Program("COMMAND",
                "Checks the point in $ARK_POINT, and exits with 0 (good), 125 (skip), another "
                "status below 128 (bad) or a higher one (stop)")}}};
});

}  // namespace
}  // namespace ark
