#include "manager/device_facts.h"

#include <algorithm>

#include "base/units.h"

namespace ark {
namespace {

constexpr double kNearlyFull = 0.85;
constexpr double kFull = 0.99;
// Room for one large write.
constexpr std::uint64_t kFreeBytesMin = 2 * kMiB;

void Add(DeviceFacts& facts, const Leader& leader, const ServerReport& report) {
  facts.used += report.used_bytes;
  facts.mended += report.mended_blocks;
  facts.lost +=
      report.lost_blocks - std::min(report.lost_blocks, leader.upkeep().ExcusedLosses(report));
  if (!report.failure.empty()) facts.failure = report.failure;
  facts.stalled |= report.stalled;
  facts.behind |= report.revision < leader.work_revision();
  facts.freeing |= report.freeing;
  if (report.capacity_bytes == 0) return;
  const double fill =
      static_cast<double>(report.used_bytes) / static_cast<double>(report.capacity_bytes);
  facts.nearly_full |= fill >= kNearlyFull;
  facts.full |= fill >= kFull || report.used_bytes + kFreeBytesMin > report.capacity_bytes;
}

}  // namespace

std::map<std::uint32_t, DeviceFacts> SurveyDevices(const Leader& leader) {
  std::map<ServerId, std::uint32_t> groups;
  for (const Pool& pool : leader.records().map->pools) {
    for (const Group& group : pool.groups) {
      for (const ServerId server : group.in_sync) ++groups[server];
    }
  }
  std::map<std::uint32_t, DeviceFacts> survey;
  for (const auto& [id, device] : leader.records().devices) {
    if (device.removed()) continue;
    DeviceFacts facts;
    for (const v1::ServerRecord& server : device.servers()) {
      const ServerHealth::Entry& entry = leader.health().at(ServerId(server.id()));
      facts.capacity += server.capacity_bytes();
      facts.groups += groups[ServerId(server.id())];
      if (!server.failure().empty()) facts.failure = server.failure();
      facts.down |= !entry.up;
      facts.out |= server.out();
      facts.held |= entry.reachable && leader.Now() < entry.held_until;
      facts.unheard |= !entry.report;
      if (entry.report) Add(facts, leader, *entry.report);
    }
    if (!device.overwritten() || facts.groups > 0) survey[id] = std::move(facts);
  }
  return survey;
}

std::string StateOf(const v1::DeviceRecord& device, const DeviceFacts& facts) {
  if (!facts.failure.empty()) return "failed";
  if (facts.out || device.overwritten()) return "out";
  if (facts.down) return "down";
  if (device.draining()) return facts.groups > 0 ? "draining" : "drained";
  return "up";
}

}  // namespace ark
