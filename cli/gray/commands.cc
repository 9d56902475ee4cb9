// ark gray

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <thread>

#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/gray/sidecars.h"
#include "cli/gray/views.h"
#include "cli/terminal.h"
#include "switch-ctl/rules/notation.h"
#include "switch-ctl/rules/rules_file.h"

namespace ark::gray {
namespace {

constexpr Duration kPollInterval = 100ms;
// A rollout goes on while its sidecar restarts, and so does the wait for it.
constexpr Duration kSilenceLimit = 60s;
// For the switches to hold a rollback that nobody asked for. One that is dead may be its cause.
constexpr Duration kFailureLimit = 10s;

Result<Sidecars> Connect(Invocation& call) {
  return call.AsUsage(Sidecars::Named(call.All("--sidecar")));
}

Result<ServiceStatus> StatusOf(Sidecars& sidecars, const std::string& service) {
  ChangeRequest request;
  request.set_service(service);
  ARK_ASSIGN(const Overview overview, sidecars.Call(rpc::kGetOverview, request));
  if (overview.services_size() == 1) return overview.services(0);
  return Error(ErrorCode::kNotFound,
               overview.services().empty()
                   ? "there is no service; add one with 'ark gray apply FILE'"
                   : "there are several services; name one of those in 'ark gray status'");
}

// Nothing more will happen by itself, unless something fails.
bool AtRest(const ServiceStatus& status) {
  return status.pending().empty() && status.rollout().phase() != Rollout::PROBING &&
         !status.widens_by_itself() &&
         std::ranges::count(status.backends(), "unknown", &BackendStatus::health) == 0;
}

struct Waiting {
  bool wanted = false;
  std::optional<Duration> limit{};
};

Result<Waiting> WaitingOf(Invocation& call) {
  if (!call.Has("--timeout")) return Waiting{call.Has("--wait")};
  ARK_ASSIGN(const Duration limit, call.Interval("--timeout"));
  return Waiting{true, limit};
}

Result<ServiceStatus> Await(Sidecars& sidecars, const std::string& service, Waiting waiting,
                            bool meant_rollback) {
  const BootTime began = SystemClock().Now();
  BootTime last_well = began;
  ProgressBar progress("");
  for (BootTime heard = began;; std::this_thread::sleep_for(kPollInterval)) {
    Result<ServiceStatus> status = StatusOf(sidecars, service);
    const BootTime now = SystemClock().Now();
    if (status) heard = now;
    if (!status || meant_rollback || status->rollout().phase() != Rollout::ROLLED_BACK) {
      last_well = now;
    }
    if (status ? !waiting.wanted || AtRest(*status) || now - last_well > kFailureLimit
               : !waiting.wanted || !status.Is(ErrorCode::kUnavailable) ||
                     now - heard > kSilenceLimit) {
      return status;
    }
    const std::string state = status ? Headline(*status) : status.error().message();
    if (waiting.limit && now - began >= *waiting.limit) {
      return Error(ErrorCode::kTimedOut,
                   fmt::format("the change is stored and goes on, but after {}: {}",
                               FormatDuration(*waiting.limit), state));
    }
    progress.Say(state);
  }
}

// How a command that has changed a rollout ends.
Status Conclude(const Invocation& call, Sidecars& sidecars, const std::string& service,
                Waiting waiting, bool meant_rollback) {
  ARK_ASSIGN(const ServiceStatus status, Await(sidecars, service, waiting, meant_rollback));
  const bool failed = !meant_rollback && status.rollout().phase() == Rollout::ROLLED_BACK;
  if (!failed || call.json()) call.Report(JsonOf(status), Headline(status));
  if (!failed) return {};
  return Error(
      ErrorCode::kUnavailable,
      fmt::format("service {} is rolled back: {}. Once that is mended, apply its file with "
                  "a new 'version', or with --restart",
                  Quote(service), status.rollout().reason()));
}

Result<ApplyRequest> RequestOf(const Invocation& call) {
  ApplyRequest request;
  ARK_ASSIGN(*request.mutable_rules(), ReadRules(call.Text("FILE")));
  request.set_restart(call.Has("--restart"));
  const Rules& rules = request.rules();
  if (!rules.stages().empty() && rules.probes().empty()) {
    Note(fmt::format("warning: {} has no [[probe]], so only health checks can fail a stage",
                     rules.file()));
  }
  return request;
}

Status ShowPlan(Invocation& call) {
  ARK_ASSIGN(const ApplyRequest request, RequestOf(call));
  ARK_ASSIGN(Sidecars sidecars, Connect(call));
  ARK_ASSIGN(const Plan plan, sidecars.Call(rpc::kPlan, request));
  call.Report(JsonOf(plan), TextOf(plan));
  return {};
}

Status Apply(Invocation& call) {
  ARK_ASSIGN(const Waiting waiting, WaitingOf(call));
  ARK_ASSIGN(const ApplyRequest request, RequestOf(call));
  ARK_ASSIGN(Sidecars sidecars, Connect(call));
  ARK_ASSIGN(const Plan plan, sidecars.Call(rpc::kApply, request));
  if (!plan.changes()) Note("The rules are as they were.");
  return Conclude(call, sidecars, request.rules().service(), waiting, /*meant_rollback=*/false);
}

Status ShowStatus(Invocation& call) {
  ARK_ASSIGN(Sidecars sidecars, Connect(call));
  ChangeRequest request;
  request.set_service(call.Text("SERVICE"));
  ARK_ASSIGN(const Overview overview, sidecars.Call(rpc::kGetOverview, request));
  call.Report(JsonOf(overview), TextOf(overview, /*with_history=*/call.Has("SERVICE")));
  return {};
}

Status Promote(Invocation& call) {
  ARK_ASSIGN(const Waiting waiting, WaitingOf(call));
  ARK_ASSIGN(Sidecars sidecars, Connect(call));
  ARK_ASSIGN(const ServiceStatus before, StatusOf(sidecars, call.Text("SERVICE")));
  ChangeRequest request;
  request.set_service(before.rollout().service());
  request.set_generation(before.rollout().generation());
  request.set_force(call.Has("--force"));
  ARK_TRY(sidecars.Call(rpc::kPromote, request));
  return Conclude(call, sidecars, request.service(), waiting, /*meant_rollback=*/false);
}

Status RollBack(Invocation& call) {
  ARK_ASSIGN(const Waiting waiting, WaitingOf(call));
  ARK_ASSIGN(Sidecars sidecars, Connect(call));
  ARK_ASSIGN(const ServiceStatus before, StatusOf(sidecars, call.Text("SERVICE")));
  ChangeRequest request;
  request.set_service(before.rollout().service());
  request.set_reason(call.Text("--reason"));
  ARK_TRY(sidecars.Call(rpc::kRollBack, request));
  return Conclude(call, sidecars, request.service(), waiting, /*meant_rollback=*/true);
}

Status Remove(Invocation& call) {
  ChangeRequest request;
  ARK_ASSIGN(*request.mutable_service(), call.Name("SERVICE", "service"));
  ARK_ASSIGN(Sidecars sidecars, Connect(call));
  ARK_TRY(StatusOf(sidecars, request.service()));
  ARK_TRY(
      call.Confirm(fmt::format("removing service {} withdraws its VIPs and routes, and so cuts "
                               "off all its clients",
                               Quote(request.service()))));
  ARK_TRY(sidecars.Call(rpc::kRemove, request));
  call.Report(Json::Object({{"service", request.service()}}),
              fmt::format("Removed service {}.", request.service()));
  return {};
}

Result<Question> QuestionOf(const Invocation& call) {
  Question question;
  question.set_service(call.Text("SERVICE"));
  question.set_packet(call.Has("--tenant") || call.Has("--guest") || call.Has("--flow"));
  const bool of_call = call.Has("--account") || call.Has("--header") || call.Has("--cookie");
  if (question.packet() == of_call || (call.Has("--guest") && call.Has("--flow"))) {
    return Error(
        ErrorCode::kInvalid,
        "describe either a packet (--tenant, with --guest or --flow) or a call (--account, "
        "--header, --cookie)");
  }
  ARK_ASSIGN(
      const std::uint32_t tenant,
      ParseNumber(call.Text("--tenant"), std::numeric_limits<std::uint32_t>::max(), "tenant"));
  question.set_tenant(tenant);
  if (call.Has("--vip")) {
    ARK_ASSIGN(const std::uint32_t vip, ParseIpv4(call.Text("--vip")));
    question.set_vip(vip);
  }
  if (call.Has("--guest")) {
    ARK_ASSIGN(const std::uint32_t guest, ParseIpv4(call.Text("--guest")));
    question.set_guest(guest);
  }
  if (call.Has("--flow")) {
    ARK_ASSIGN(*question.mutable_flow(), ParseFlow(call.Text("--flow")));
  }
  question.set_udp(call.Has("--udp"));
  question.set_account(call.Text("--account"));
  for (const std::string& header : call.All("--header")) {
    ARK_ASSIGN(*question.add_metadata(), ParsePair(Rule::HEADER, header));
  }
  for (const std::string& cookie : call.All("--cookie")) {
    ARK_ASSIGN(*question.add_metadata(), ParsePair(Rule::COOKIE, cookie));
  }
  return question;
}

Status Explain(Invocation& call) {
  ARK_ASSIGN(const Question question, call.AsUsage(QuestionOf(call)));
  ARK_ASSIGN(Sidecars sidecars, Connect(call));
  ARK_ASSIGN(const Answer answer, sidecars.Call(rpc::kExplain, question));
  call.Report(JsonOf(answer), TextOf(answer));
  return {};
}

const CommandFamily kFamily(Section::kOperations, [] {
  const Parameter file = Argument("FILE", "A service's rules, in TOML");
  const Parameter service = Argument("SERVICE", "Its name, if there are several").Optional();
  const Parameter restart = Flag("--restart", "Begin at the first stage, even after a rollback");
  const Parameter wait = Flag("--wait", "Until the rollout rests, and fail if it is rolled back");
  const Parameter timeout = Option("--timeout", "SECONDS", "The same, but no longer than this");
  const Parameter sidecar =
      RepeatedOption("--sidecar", "HOST:PORT", "An ark-switch to ask, instead of $ARK_SIDECARS");
  return std::vector<Command>{
      {"gray plan",
       "Check a rules file, and say what applying it would do",
       ShowPlan,
       {file, restart, sidecar}},
      {"gray apply",
       "Set a service's rules, and begin or continue its rollout",
       Apply,
       {file, restart, wait, timeout, sidecar}},
      {"gray status",
       "Show the rollouts, backends and sidecars",
       ShowStatus,
       {Argument("SERVICE", "Only this one, with its history").Optional(), sidecar}},
      {"gray promote",
       "Widen a rollout to its next stage",
       Promote,
       {service, Flag("--force", "Even if this stage has not passed"), wait, timeout, sidecar}},
      {"gray rollback",
       "Send all of a service's traffic to its stable backends",
       RollBack,
       {service, Option("--reason", "TEXT", "For the history"),
        Flag("--wait", "Until every switch has taken it"), timeout, sidecar}},
      {"gray explain",
       "Say where a packet or a call goes now, and by which rule",
       Explain,
       {service, Option("--vip", "ADDRESS", "Names the service by its VIP"),
        Option("--tenant", "N", "The packet's VNI or GRE key; 0 for plain IP").Default("0"),
        Option("--guest", "ADDRESS", "Its inner address"),
        Option("--flow", "FLOW", "Its inner flow, as '10.0.0.5:40000 -> 10.0.0.9:80'"),
        Flag("--udp", "The flow is not TCP"), Option("--account", "NAME", "Its calls and tenants"),
        RepeatedOption("--header", "NAME=VALUE", "A header of the call"),
        RepeatedOption("--cookie", "NAME=VALUE", "A cookie of the call"), sidecar}},
      {"gray rm", "Stop serving a service", Remove, {Argument("SERVICE", "Its name"), sidecar}}};
});

}  // namespace
}  // namespace ark::gray
