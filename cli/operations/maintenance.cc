// ark node maintenance

#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "base/text/quantities.h"
#include "cli/command.h"
#include "proto/control/admin_client.h"

namespace ark {
namespace {

using Request = v1::ChangeMaintenanceRequest;

constexpr Duration kPollInterval = 50ms;

Result<v1::Maintenance> Ask(ManagerClient& manager, const std::string& node,
                            Request::Action action) {
  Request request;
  request.set_host(node);
  request.set_action(action);
  return manager.Call(manager_rpc::kChangeMaintenance, request);
}

// The manager knows no hosts of managers or of etcd's members, so their addresses have to tell.
// One on a unix socket is on the host of the manager that uses it, and goes with that.
Result<std::vector<std::string>> ControlHazards(ManagerClient& manager,
                                                const v1::Maintenance& state) {
  const auto among = [](const auto& hosts, const std::string& address) {
    return std::ranges::count(hosts, address.substr(0, address.rfind(':'))) > 0;
  };
  const auto here = [&](const std::string& address) { return among(state.addresses(), address); };
  const auto stays = [&](const std::string& address) {
    return !here(address) && !among(state.other_addresses(), address);
  };
  std::vector<std::string> hazards;
  ARK_ASSIGN(const std::vector<std::string> managers, manager.Addresses());
  const auto takes_over = [&](const std::string& address) {
    v1::Inspection ignored;
    return stays(address) && manager.ChannelTo(address)->Call(manager_rpc::kInspect.path,
                                                              v1::InspectRequest(), ignored, 1s);
  };
  if (std::ranges::any_of(managers, here) && std::ranges::none_of(managers, takes_over)) {
    hazards.emplace_back("no other manager is running, so nothing could be opened or fail over");
  }
  v1::InspectRequest request;
  request.set_etcd(true);
  ARK_ASSIGN(const v1::Inspection inspection, manager.Call(manager_rpc::kInspect, request));
  const auto left = std::ranges::count_if(inspection.etcd(), [&](const v1::EtcdEndpoint& member) {
    return member.failure().empty() && stays(member.address());
  });
  if (std::ranges::any_of(inspection.etcd(), here, &v1::EtcdEndpoint::address) &&
      2 * left <= inspection.etcd_size()) {
    hazards.push_back(fmt::format("etcd would have {} of {} members, which is no majority", left,
                                  inspection.etcd_size()));
  }
  return hazards;
}

Result<v1::Maintenance> Assess(ManagerClient& manager, const std::string& node) {
  ARK_ASSIGN(v1::Maintenance state, Ask(manager, node, Request::CHECK));
  ARK_ASSIGN(const std::vector<std::string> hazards, ControlHazards(manager, state));
  for (const std::string& hazard : hazards) state.add_hazards(hazard);
  return state;
}

Error Unsafe(const std::string& node, const v1::Maintenance& state) {
  return {ErrorCode::kBusy,
          fmt::format("node {} cannot stop now: {}. Mend what 'ark status' shows, {}or accept this "
                      "with --force",
                      Quote(node), fmt::join(state.hazards(), "; "),
                      state.other_addresses().empty() ? "" : "end the other node's maintenance, ")};
}

void Report(const Invocation& call, const v1::Maintenance& state, std::string text) {
  const std::vector<std::string> writers(state.writers().begin(), state.writers().end());
  const std::vector<std::string> hazards(state.hazards().begin(), state.hazards().end());
  if (!writers.empty()) {
    text += fmt::format(
        "\nGuests there write to {}. They outlast a restart of the daemons; before a reboot, "
        "migrate them.",
        fmt::join(writers, ", "));
  }
  call.Report(Json::Object({{"name", call.Text("NODE")},
                            {"maintenance", state.active()},
                            {"safe", hazards.empty()},
                            {"hazards", hazards},
                            {"writers", writers}}),
              text);
}

Result<v1::Maintenance> AwaitDeparture(ManagerClient& manager, const std::string& node,
                                       Duration limit) {
  for (const BootTime began = SystemClock().Now();; std::this_thread::sleep_for(kPollInterval)) {
    ARK_ASSIGN(v1::Maintenance state, Ask(manager, node, Request::CHECK));
    if (!state.active()) {
      return Error(ErrorCode::kStale,
                   fmt::format("somebody has ended the maintenance of node {}", Quote(node)));
    }
    if (state.groups() + state.groups_settling() == 0) return state;
    if (SystemClock().Now() - began >= limit) {
      return Error(ErrorCode::kTimedOut,
                   fmt::format("node {} is in maintenance, but {} groups do not serve without it "
                               "yet, so do not stop it; see 'ark status', and run this again",
                               Quote(node), state.groups() + state.groups_settling()));
    }
  }
}

Status Maintain(Invocation& call) {
  ARK_ASSIGN(const std::string node, call.Name("NODE", "node"));
  ARK_ASSIGN(const Duration limit, call.Interval("--timeout"));
  const bool force = call.Has("--force");
  if (int{force} + int{call.Has("--end")} + int{call.Has("--check")} > 1) {
    return call.WrongUsage("give only one of --check, --end and --force");
  }
  ManagerClient manager(call.ark_dir());
  if (call.Has("--end")) {
    ARK_TRY(Ask(manager, node, Request::END));
    call.Report(Json::Object({{"name", node}, {"maintenance", false}}),
                fmt::format("Node {} is in service. Run 'ark wait' before the next one.", node));
    return {};
  }
  ARK_ASSIGN(v1::Maintenance state, Assess(manager, node));
  if (!force && !state.hazards().empty()) {
    if (call.json()) Report(call, state, "");
    return Unsafe(node, state);
  }
  if (call.Has("--check")) {
    Report(call, state, fmt::format("The cluster can do without node {}.", node));
    return {};
  }
  ARK_TRY(Ask(manager, node, force ? Request::FORCE : Request::BEGIN));
  ARK_TRY(AwaitDeparture(manager, node, limit));
  // Something else may have failed meanwhile, or another node have been taken.
  ARK_ASSIGN(state, Assess(manager, node));
  if (!force && !state.hazards().empty()) {
    if (call.json()) Report(call, state, "");
    return Unsafe(node, state).While("it is in maintenance, which --end undoes, but");
  }
  for (const std::string& hazard : state.hazards()) Note("warning: once it stops, " + hazard);
  Report(call, state,
         fmt::format("Node {0} may stop. Afterwards, run 'ark node maintenance {0} --end'.", node));
  return {};
}

const CommandFamily kFamily(Section::kOperations, [] {
  return std::vector<Command>{
      {"node maintenance",
       "Move a host's work to the others, so that it may stop",
       Maintain,
       {Argument("NODE", "Its name"), Flag("--check", "Only say whether it could stop"),
        Flag("--end", "Put it back in service"),
        Flag("--force", "Even if guests would wait, or history pause"),
        Option("--timeout", "SECONDS", "For the others to take over").Default("60")}}};
});

}  // namespace
}  // namespace ark
