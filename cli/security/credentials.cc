// ark credential

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <thread>

#include "base/log.h"
#include "base/text/quantities.h"
#include "base/text/times.h"
#include "cli/security/issuing.h"
#include "cli/terminal.h"
#include "proto/control/access_client.h"
#include "proto/control/credential_keeper.h"
#include "proto/control/enrolment.h"
#include "proto/credential_path.h"

namespace ark {
namespace {

using Action = apb::ChangeRequest;
using Names = std::set<std::string>;

constexpr Role kDaemons = Role::kManager | Role::kStorage | Role::kHypervisor | Role::kSwitch;
constexpr Duration kPollInterval = 100ms;
// The daemons of a host share a credential, and the first to hear of a change answers for all.
constexpr Duration kStragglerTime = 1s;

Role RoleOf(const apb::Record& record) { return static_cast<Role>(record.role()); }
WallTime ExpiryOf(const apb::Record& record) { return WallTime(Duration(record.expires_ns())); }

std::string StateOf(const apb::Record& record) {
  if (record.revoked()) return "revoked";
  if (record.used_by() != 0) return "used";
  return ExpiryOf(record) < SystemClock().WallNow() ? "expired" : "valid";
}

Json Describe(const apb::Record& record) {
  return Json::Object({{"serial", fmt::format("{:016x}", record.serial())},
                       {"name", record.name()},
                       {"role", NameOf(RoleOf(record), ",")},
                       {"state", StateOf(record)},
                       {"expires", ExpiryOf(record)},
                       {"renews", record.renew_every_ns() > 0 && record.grants() == 0}});
}

Status List(Invocation& call) {
  ARK_ASSIGN(apb::Registry registry, ManagerClient(call.ark_dir()).Call(access_rpc::kList, {}));
  std::vector<apb::Record> records(registry.records().begin(), registry.records().end());
  std::ranges::sort(records, {}, [](const auto& one) { return std::pair(one.name(), one.role()); });
  Json json = Json::Array();
  Table table{{"SERIAL", "NAME", "ROLE", "STATE", "EXPIRES"}};
  for (const apb::Record& record : records) {
    if (record.grants() != 0 && StateOf(record) != "valid") continue;
    json.Push(Describe(record));
    table.push_back({fmt::format("{:016x}", record.serial()), record.name(),
                     NameOf(RoleOf(record), ","), StateOf(record), FormatTime(ExpiryOf(record))});
  }
  call.Report(json, FormatListing(table));
  return {};
}

// etcd needs its certificates before a manager can run.
Result<Credential> IssueOffline(const std::string& ark_dir, apb::Record record, Duration lifetime) {
  ARK_ASSIGN(const Credential manager,
             ReadCredential(CredentialPath(ark_dir, NameOf(Role::kManager))));
  record.set_serial(NewSerial());
  record.set_expires_ns((SystemClock().WallNow() + lifetime).time_since_epoch().count());
  *record.mutable_managers() = manager.body.record().managers();
  return MintCredential(manager, record);
}

Status Issue(Invocation& call) {
  apb::Record record;
  ARK_ASSIGN(*record.mutable_name(), call.Name("NAME", "holder"));
  ARK_ASSIGN(const Role role, GivenRoles(call, /*of_node=*/false));
  record.set_role(static_cast<std::uint32_t>(role));
  if ((role == Role::kEtcd) != call.Has("--address")) {
    return call.WrongUsage("the role etcd needs its member's --address, and no other takes one");
  }
  for (std::string address : call.All("--address")) {
    std::erase_if(address, [](char c) { return c == '[' || c == ']'; });
    record.add_addresses(address);
  }
  Duration lifetime{};
  if (call.Has("--valid-for")) {
    ARK_ASSIGN(lifetime, call.Interval("--valid-for"));
    if (call.Has("--renew-every") || lifetime < 1s || lifetime > kLifetimeMax) {
      return call.WrongUsage("--valid-for takes from 1s to 3650d, and no --renew-every");
    }
  } else {
    ARK_ASSIGN(const Duration renewal, GivenRenewal(call));
    record.set_renew_every_ns(renewal.count());
  }
  const std::string& path = call.Text("--output");
  ARK_TRY(CheckAbsent(path));
  Result<Credential> credential = RequestCredential(call.ark_dir(), record, lifetime);
  if (role == Role::kEtcd && credential.Is(ErrorCode::kUnavailable)) {
    if (auto local = IssueOffline(call.ark_dir(), record, lifetime);
        !local.Is(ErrorCode::kNotFound)) {
      credential = std::move(local);
    }
  }
  ARK_TRY(credential);
  ARK_TRY(WriteCredential(path, *credential));
  call.Report(Describe(credential->body.record()),
              fmt::format("Wrote {}, valid until {}. Keep it secret.", path,
                          FormatTime(credential->identity.expires)));
  return {};
}

Status Refresh(Invocation& call) {
  ARK_TRY(UseCredentialFile(call.ark_dir(), call.Text("FILE")));
  const std::vector<std::string>& managers = call.All("--manager");
  if (call.Has("--follow")) {
    SetLogSink([](LogLevel level, std::string_view message) {
      if (level != LogLevel::kDebug) Note(message);
    });
    FollowManagers(call.ark_dir(), managers);
    for (;;) pause();
  }
  ManagerClient client = managers.empty() ? ManagerClient(call.ark_dir()) : ManagerClient(managers);
  // The managers may first have to learn of it, then renew it, and last hear that it arrived.
  for (int round = 0; round < 3; ++round) {
    ARK_ASSIGN(const bool changed, UpdateCredential(client));
    if (!changed) break;
  }
  call.Report(Describe(OwnCredential()->body.record()),
              fmt::format("{} is current, and valid until {}.", call.Text("FILE"),
                          FormatTime(OwnCredential()->identity.expires)));
  return {};
}

// Returns the holders of daemons' credentials that have not caught up within `limit`.
Result<Names> AwaitDaemons(ManagerClient& manager, std::uint64_t revision, Duration limit) {
  const BootTime deadline = SystemClock().Now() + limit;
  for (;;) {
    ARK_ASSIGN(const apb::Registry registry, manager.Call(access_rpc::kList, {}));
    Names behind;
    Names current;
    for (const apb::Record& record : registry.records()) {
      if (!Overlap(RoleOf(record), kDaemons) || IsUnused(record) || StateOf(record) != "valid") {
        continue;
      }
      const bool lags =
          record.revision() < revision || record.expires_ns() <= record.stale_through_ns();
      (lags ? behind : current).insert(HolderOf(record));
    }
    // The records from before a node joined again never catch up.
    for (const std::string& holder : current) behind.erase(holder);
    if (behind.empty() || SystemClock().Now() >= deadline) return behind;
    std::this_thread::sleep_for(kPollInterval);
  }
}

Status ChangeHolders(Invocation& call, Action::Action action, const Names& holders) {
  ARK_ASSIGN(const Duration limit, call.Interval("--timeout"));
  ManagerClient manager(call.ark_dir());
  Json changed = Json::Array();
  int count = 0;
  Role roles = Role::kNobody;
  std::uint64_t revision = 0;
  for (const std::string& holder : holders) {
    apb::ChangeRequest request;
    request.set_action(action);
    request.set_holder(holder);
    // An answer has at most 64 records, and a revoked one never comes again.
    for (bool more = true; more;) {
      ARK_ASSIGN(const apb::Registry registry, manager.Call(access_rpc::kChange, request));
      revision = registry.standing().revision();
      for (const apb::Record& record : registry.records()) {
        changed.Push(Describe(record));
        roles = roles | RoleOf(record);
        ++count;
      }
      more = action == Action::REVOKE && registry.records_size() >= 64;
    }
  }
  ARK_ASSIGN(const Names behind, AwaitDaemons(manager, revision, limit));
  call.Report(Json::Object({{"credentials", changed},
                            {"behind", std::vector<std::string>(behind.begin(), behind.end())}}),
              fmt::format("{} {} credential{}.", action == Action::REVOKE ? "Revoked" : "Rotated",
                          count, count == 1 ? "" : "s"));
  if (!behind.empty()) {
    Note(fmt::format("These learn of it when they next reach a manager: {}.",
                     fmt::join(behind, ", ")));
  }
  if (action != Action::REVOKE) return {};
  if (Overlap(roles, Role::kStorage)) {
    Note("Its holder still has the data key: run 'ark credential rotate --data-key'.");
  }
  if (Overlap(roles, Role::kManager)) {
    Note("Its holder still has the authority's key: see \"A host is stolen\" in docs/security.md.");
  }
  return {};
}

Status Revoke(Invocation& call) {
  ARK_TRY(call.Interval("--timeout"));
  ARK_TRY(call.Confirm(fmt::format("the daemons and guests of {} lose the cluster at once",
                                   Quote(call.Text("HOLDER")))));
  return ChangeHolders(call, Action::REVOKE, {call.Text("HOLDER")});
}

// Nobody gets a ticket of the new key before every server has that key, and the old one goes only
// once every host has such a ticket.
Status RotateDataKey(Invocation& call) {
  ARK_ASSIGN(const Duration limit, call.Interval("--timeout"));
  ManagerClient manager(call.ark_dir());
  apb::ChangeRequest request;
  request.set_key(NewSerial());
  for (const Action::Action step : {Action::ADD_KEY, Action::USE_KEY, Action::RETIRE_KEYS}) {
    request.set_action(step);
    ARK_ASSIGN(const apb::Registry registry, manager.Call(access_rpc::kChange, request));
    ARK_ASSIGN(const Names behind, AwaitDaemons(manager, registry.standing().revision(), limit));
    if (!behind.empty() && !call.Has("--force")) {
      return Error(ErrorCode::kTimedOut,
                   fmt::format("the old data key may still be honoured, since these do not answer: "
                               "{}; start or revoke them and run this again, or add --force",
                               fmt::join(behind, ", ")));
    }
    std::this_thread::sleep_for(kStragglerTime);
  }
  call.Report(Json::Object({{"key", fmt::format("{:016x}", request.key())}}),
              "Replaced the data key. Tickets of the old one are refused.");
  return {};
}

Status Rotate(Invocation& call) {
  if (call.Has("HOLDER") + call.Has("--all") + call.Has("--data-key") != 1) {
    return call.WrongUsage("give one of HOLDER, --all and --data-key");
  }
  if (call.Has("--data-key")) return RotateDataKey(call);
  if (call.Has("HOLDER")) return ChangeHolders(call, Action::ROTATE, {call.Text("HOLDER")});
  ARK_ASSIGN(const auto registry, ManagerClient(call.ark_dir()).Call(access_rpc::kList, {}));
  Names holders;
  for (const apb::Record& record : registry.records()) {
    if (record.grants() == 0 && StateOf(record) == "valid") holders.insert(record.name());
  }
  return ChangeHolders(call, Action::ROTATE, holders);
}

const CommandFamily kFamily(Section::kOperations, [] {
  const Parameter holder = Argument("HOLDER", "A node's or another holder's name, or one serial");
  const Parameter timeout =
      Option("--timeout", "SECONDS", "For the daemons to learn of it").Default("15");
  return std::vector<Command>{
      {"credential issue",
       "Make a credential for a person or a program",
       Issue,
       {Argument("NAME", "Its holder"),
        Option("--role", "ROLE", "Such as administrator, read-only or etcd").Required(),
        Option("--output", "FILE", "For ARK_CREDENTIAL").Required(),
        Option("--valid-for", "DURATION", "It ends then, and is never renewed"), RenewalOption(),
        RepeatedOption("--address", "IP", "Of an etcd member")}},
      {"credential ls", "List the credentials, and the tokens that are unused", List},
      {"credential refresh",
       "Bring a credential's file up to date, for etcd or Prometheus",
       Refresh,
       {Argument("FILE", "From 'ark credential issue'"), Flag("--follow", "Keep doing so"),
        RepeatedOption("--manager", "HOST:PORT", "If they have moved")}},
      {"credential rotate",
       "Replace keys and certificates, while guests run",
       Rotate,
       {holder.Optional(), Flag("--all", "Every holder's"),
        Flag("--data-key", "The key of the data path's tickets"), timeout,
        Flag("--force", "With --data-key: go on without hosts that do not answer")}},
      {"credential revoke", "Shut a holder out for good", Revoke, {holder, timeout}}};
});

}  // namespace
}  // namespace ark
