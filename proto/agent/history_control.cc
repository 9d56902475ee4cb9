#include "proto/agent/history_control.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "base/epoll_reactor.h"
#include "base/text/quantities.h"
#include "proto/agent/socket.h"
#include "proto/cluster_folder.h"

namespace ark {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr Duration kGlanceLimit = 1s;
// How much longer than it was given an agent may take to answer.
constexpr Duration kAnswerMargin = 3s;
constexpr Duration kRetryDelay = 100ms;
constexpr Duration kRestartPatience = 5s;

bool AgentIsAway(const Result<ProtectionReport>& report) {
  return report.Is(ErrorCode::kUnavailable) || report.Is(ErrorCode::kTimedOut);
}

Result<ProtectionReport> Ask(Reactor& reactor, const std::string& ark_dir, const std::string& name,
                             SyncMode mode, Duration limit) {
  const SyncRequest request{.limit_ns = limit.count(), .mode = static_cast<std::uint64_t>(mode)};
  ARK_ASSIGN(const std::string reply,
             reactor.BlockOn(AskAgent(reactor, ark_dir, AgentOp::kSync, EncodeBody(request, name),
                                      limit + kAnswerMargin)));
  return DecodeReport(reply);
}

}  // namespace

std::string_view NameOf(Protection state) {
  switch (state) {
    case Protection::kCurrent:
      return "current";
    case Protection::kCatchingUp:
      return "catching-up";
    case Protection::kOff:
      return "off";
    case Protection::kStalled:
      break;
  }
  return "stalled";
}

Result<WallTime> SyncVolume(const std::string& ark_dir, const std::string& name, Duration limit) {
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  const BootTime deadline = reactor->Now() + limit;
  Result<ProtectionReport> report = Ask(*reactor, ark_dir, name, SyncMode::kDurable, limit);
  // An agent that is restarting costs only time. One that stays away is reported, and so is a
  // cluster that has been stopped, which has no configuration.
  const BootTime give_up = std::min(deadline, reactor->Now() + kRestartPatience);
  while (AgentIsAway(report) && reactor->Now() + kRetryDelay < give_up &&
         access(ConfigPath(ark_dir).c_str(), F_OK) == 0) {
    reactor->BlockOn(reactor->Sleep(kRetryDelay));
    report = Ask(*reactor, ark_dir, name, SyncMode::kDurable, deadline - reactor->Now());
  }
  if (!report) return report.error();
  if (report->state == Protection::kCurrent) return report->point;
  if (report->state == Protection::kOff) {
    return Error(
        ErrorCode::kInvalid,
        fmt::format("volume '{}' keeps no history; turn it on with 'ark policy set'", name));
  }
  return Error(ErrorCode::kTimedOut,
               fmt::format("the history of volume '{}' is still {} after {}: {}; see 'ark status'",
                           name, NameOf(report->state), FormatDuration(limit), report->reason));
}

Result<ProtectionReport> QueryProtection(const std::string& ark_dir, const std::string& name) {
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  Result<ProtectionReport> report = Ask(*reactor, ark_dir, name, SyncMode::kGlance, kGlanceLimit);
  if (AgentIsAway(report)) return ProtectionReport{.reason = report.error().message()};
  return report;
}

std::string EncodeReport(const ProtectionReport& report) {
  const SyncReply reply{
      .protection = static_cast<std::uint64_t>(report.state),
      .lag_ns = std::chrono::duration_cast<Duration>(Seconds(report.lag_seconds)).count(),
      .point_ns = report.point.time_since_epoch().count()};
  return EncodeBody(reply, report.reason);
}

Result<ProtectionReport> DecodeReport(std::string_view body) {
  ARK_ASSIGN(const auto reply, DecodeBody<SyncReply>(body));
  if (reply.head.protection > static_cast<std::uint64_t>(Protection::kOff)) {
    return Error(ErrorCode::kInvalid, "the agent reported an unknown state of protection");
  }
  return ProtectionReport{.state = static_cast<Protection>(reply.head.protection),
                          .lag_seconds = Seconds(Duration(reply.head.lag_ns)).count(),
                          .reason = std::string(reply.rest),
                          .point = WallTime(Duration(reply.head.point_ns))};
}

}  // namespace ark
