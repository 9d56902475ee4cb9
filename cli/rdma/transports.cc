#include "cli/rdma/transports.h"

#include <fmt/format.h>

#include <map>
#include <set>
#include <tuple>

#include "cli/terminal.h"

namespace ark {
namespace {

constexpr std::size_t kNamesShownMax = 3;

std::string TrafficOf(const v1::TransportReport& use) {
  return use.replication() ? "replication" : "clients";
}

std::string Few(const std::set<std::string>& names) {
  if (names.empty()) return "-";
  if (names.size() <= kNamesShownMax) return fmt::format("{}", fmt::join(names, ", "));
  return fmt::format("{} and {} more", *names.begin(), names.size() - 1);
}

}  // namespace

Json TransportsAsJson(const v1::ClusterStatus& status) {
  Json uses = Json::Array();
  for (const v1::MemberStatus& member : status.members()) {
    for (const v1::TransportReport& use : member.transports()) {
      uses.Push(Json::Object({{"traffic", TrafficOf(use)},
                              {"transport", use.transport()},
                              {"reason", use.reason()},
                              {"connections", use.connections()},
                              {"from", std::vector(use.peers().begin(), use.peers().end())},
                              {"to", member.name()}}));
    }
  }
  return uses;
}

std::string TransportsAsText(const v1::ClusterStatus& status) {
  struct Row {
    std::uint64_t connections = 0;
    std::set<std::string> from;
    std::set<std::string> to;
  };
  std::map<std::tuple<std::string, std::string, std::string>, Row> rows;
  for (const v1::MemberStatus& member : status.members()) {
    for (const v1::TransportReport& use : member.transports()) {
      Row& row = rows[{TrafficOf(use), use.transport(), use.reason()}];
      row.connections += use.connections();
      row.from.insert(use.peers().begin(), use.peers().end());
      row.to.insert(member.name());
    }
  }
  if (rows.empty()) return "";
  Table table{{"TRAFFIC", "TRANSPORT", "CONNECTIONS", "FROM", "TO", "WHY"}};
  for (const auto& [kind, row] : rows) {
    const auto& [traffic, transport, reason] = kind;
    table.push_back(
        {traffic, transport, std::to_string(row.connections), Few(row.from), Few(row.to), reason});
  }
  return "\n" + FormatTable(table);
}

}  // namespace ark
