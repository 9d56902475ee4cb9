// ark audit

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "base/text/quantities.h"
#include "base/text/times.h"
#include "cli/address_list.h"
#include "cli/command.h"
#include "cli/terminal.h"
#include "proto/control/access_client.h"
#include "proto/control/audit_log.h"

namespace ark {
namespace {

constexpr Duration kCallLimit = 10s;
constexpr std::uint64_t kEntriesMax = 10'000;

struct Source {
  std::string name;
  std::string address;
  Role role;
};

Result<std::vector<Source>> SourcesOf(const Invocation& call) {
  if (call.Has("--store")) {
    return std::vector<Source>{{call.Text("--store"), call.Text("--store"), Role::kStorage}};
  }
  ManagerClient manager(call.ark_dir());
  ARK_ASSIGN(const v1::Catalog catalog, manager.Call(manager_rpc::kGetCatalog, {}));
  ARK_ASSIGN(const std::vector<std::string> managers, manager.Addresses());
  std::vector<Source> sources;
  for (const std::string& address : managers) {
    sources.push_back(
        {managers.size() > 1 ? "manager " + address : "manager", address, Role::kManager});
  }
  for (const v1::StoreRecord& store : catalog.stores()) {
    sources.push_back({store.name(), store.rpc_address(), Role::kStorage});
  }
  for (int i = 0; i < std::min(catalog.live_agents_size(), catalog.agent_addresses_size()); ++i) {
    sources.push_back({catalog.live_agents(i), catalog.agent_addresses(i), Role::kHypervisor});
  }
  // The managers know of neither sidecars nor fronts.
  std::vector<std::string> others = call.All("--also");
  if (const char* sidecars = std::getenv("ARK_SIDECARS")) others.emplace_back(sidecars);
  for (const std::string& address : SplitAddresses(others)) {
    sources.push_back({address, address, Role::kSwitch | Role::kManager});
  }
  return sources;
}

// An entry may quote whatever a refused caller sent.
std::string Printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return text;
}

Status ShowAudit(Invocation& call) {
  apb::AuditRequest request;
  ARK_ASSIGN(const std::uint64_t limit, call.Number("--limit", 1, kEntriesMax));
  request.set_limit(static_cast<std::uint32_t>(limit));
  if (call.Has("--since")) {
    ARK_ASSIGN(const WallTime since, call.Time("--since"));
    request.set_since_ns(since.time_since_epoch().count());
  }
  ARK_ASSIGN(const std::vector<Source> sources, SourcesOf(call));
  std::multimap<std::int64_t, std::pair<std::string, apb::AuditEntry>> entries;
  for (const Source& source : sources) {
    apb::AuditReply reply;
    const Status read = RpcChannel::To(source.address, source.role)
                            ->Call(kReadAuditMethod, request, reply, kCallLimit);
    if (read.Is(ErrorCode::kDenied) || sources.size() == 1) ARK_TRY(read);
    if (!read) Note(fmt::format("warning: {} is missing: {}", source.name, read.error().message()));
    for (const apb::AuditEntry& entry : reply.entries()) {
      entries.emplace(entry.time_ns(), std::pair(source.name, entry));
      if (entries.size() > limit) entries.erase(entries.begin());
    }
  }
  Json json = Json::Array();
  Table table{{"TIME", "AT", "CALLER", "OUTCOME", "ACT"}};
  for (const auto& [time_ns, found] : entries) {
    const auto& [daemon, entry] = found;
    const WallTime time{Duration(time_ns)};
    json.Push(Json::Object({{"time", time},
                            {"daemon", daemon},
                            {"caller", entry.caller()},
                            {"role", entry.role()},
                            {"serial", entry.serial()},
                            {"address", entry.address()},
                            {"act", entry.act()},
                            {"outcome", entry.outcome()},
                            {"error", entry.error()}}));
    table.push_back({FormatTime(time), Printable(daemon), Printable(entry.caller()),
                     Printable(entry.outcome()), Printable(entry.act())});
  }
  call.Report(json, FormatListing(table));
  return {};
}

const CommandFamily kFamily(Section::kOperations, [] {
  return std::vector<Command>{
      {"audit",
       "List destructive acts and refusals, and who asked",
       ShowAudit,
       {Option("--since", "WHEN", "Only those from then on"),
        Option("--limit", "N", "Only the newest").Default("1000"),
        RepeatedOption("--also", "HOST:PORT", "A front, or a sidecar not in $ARK_SIDECARS"),
        Option("--store", "HOST:PORT", "Ask only this store")}}};
});

}  // namespace
}  // namespace ark
