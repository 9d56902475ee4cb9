#include "agent/catalog_requests.h"

#include <fmt/core.h>

#include "proto/history/cluster_history.h"

namespace ark {
namespace {

constexpr Duration kStoresLimit = 30s;

void Append(AgentMessage& listing, const std::string& name, WallTime time) {
  ListedName entry{.unix_ns = time.time_since_epoch().count()};
  name.copy(entry.name.data(), entry.name.size());
  listing.body += EncodeBody(entry);
}

Result<AgentMessage> ListVolumes(ManagerClient& manager) {
  ARK_ASSIGN(const v1::VolumeList list, manager.Call(manager_rpc::kListVolumes, {}));
  AgentMessage listing;
  for (const v1::VolumeRecord& volume : list.volumes()) {
    Append(listing, volume.name(), WallTime(Duration(volume.created_ns())));
  }
  return listing;
}

Result<AgentMessage> ListSnapshots(ManagerClient& manager, const std::string& name) {
  ARK_TRY(CheckName(name));
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, name));
  const Result<Timeline> timeline = history.client.GetTimeline(name, history.live);
  // The stores have not heard of a volume that keeps no history.
  if (timeline.Is(ErrorCode::kNotFound) && history.live) return AgentMessage();
  if (!timeline) return timeline.error();
  AgentMessage listing;
  for (const TimelinePoint& point : timeline->points) {
    if (!point.snapshot.empty()) Append(listing, point.snapshot, point.at);
  }
  return listing;
}

// Removes the snapshot if there is no `time`.
Result<AgentMessage> ChangeSnapshot(ManagerClient& manager, const PointName& point,
                                    std::optional<WallTime> time) {
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, point.volume));
  if (!history.live) {
    return Error(ErrorCode::kNotFound, fmt::format("volume '{}' does not exist", point.volume));
  }
  ARK_TRY(time ? history.client.CreateSnapshot(*history.live, point.snapshot, *time, kStoresLimit)
               : history.client.RemoveSnapshot(point.volume, point.snapshot));
  return AgentMessage();
}

}  // namespace

Task<Result<AgentMessage>> AnswerCatalogRequest(Host& host, Agent& agent, AgentOp op,
                                                std::string body) {
  ManagerClient* const manager = &host.manager;
  std::function<Result<AgentMessage>()> answer;
  if (op == AgentOp::kListVolumes) {
    answer = [manager] { return ListVolumes(*manager); };
  } else if (op == AgentOp::kListSnapshots) {
    answer = [manager, body] { return ListSnapshots(*manager, body); };
  } else {
    ARK_CO_ASSIGN(const PointName point, ParsePoint(body, TimeContext::Current()));
    if (point.kind != PointName::Kind::kSnapshot) {
      co_return Error(ErrorCode::kInvalid, "a snapshot is named as VOLUME@SNAPSHOT");
    }
    std::optional<WallTime> time;
    if (op == AgentOp::kCreateSnapshot) {
      ARK_CO_ASSIGN(const ProtectionReport report,
                    co_await agent.Sync(point.volume, SyncMode::kDurable, kStoresLimit));
      if (report.state != Protection::kCurrent) {
        co_return Error(
            ErrorCode::kUnavailable,
            fmt::format("the protection of volume '{0}' is {1}, so its present cannot be kept; see "
                        "'ark info {0}'",
                        point.volume, NameOf(report.state)));
      }
      time = std::chrono::floor<std::chrono::microseconds>(report.point);
    }
    answer = [manager, point, time] { return ChangeSnapshot(*manager, point, time); };
  }
  co_return co_await host.slow_workers.Run(answer);
}

}  // namespace ark
