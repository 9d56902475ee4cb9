// ark status, ark wait

#include <fmt/core.h>

#include <algorithm>
#include <thread>

#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/local/gateway.h"
#include "cli/local/layout.h"
#include "cli/rdma/transports.h"
#include "cli/terminal.h"
#include "proto/control/manager_client.h"

namespace ark {
namespace {

constexpr Duration kStatusLimit = 3s;
constexpr Duration kWaitInterval = 50ms;

struct DaemonRow {
  std::string name{};
  std::string role{};
  std::optional<pid_t> pid{};
  std::string state{};
  std::string path{};
  const v1::MemberStatus* member = nullptr;
};

// The manager's view, corrected by what can be seen of this machine's processes: it notices a death
// only after a while, and its own or etcd's never.
class Survey {
 public:
  Status Take(const std::string& ark_dir, ManagerClient& manager) {
    ARK_ASSIGN(const std::optional<Layout> layout, LoadLayout(ark_dir));
    if (layout) {
      nbd_socket_ = NbdSocketPath(ark_dir);
      for (const Daemon& daemon : DaemonsOf(ark_dir, *layout)) AddProcess(daemon, !layout->node);
      stopped_ = !manager.Addresses() && std::ranges::all_of(rows_, [](const DaemonRow& row) {
        return row.state == "dead";
      });
    } else {
      ARK_TRY(manager.Addresses());
    }
    if (stopped_) {
      problems_.clear();
      AddProblem(v1::HEALTH_UNAVAILABLE, "stopped", "the cluster is not running", "run 'ark up'");
    }
    if (health_ != v1::HEALTH_UNAVAILABLE) AskManager(manager);
    std::ranges::stable_sort(problems_, std::greater(), &v1::ClusterProblem::severity);
    return {};
  }

  // The leader knows nothing of those who stand by.
  void CheckStandbys(ManagerClient& manager) {
    const auto addresses = manager.Addresses();
    if (!answered_ || !addresses) return;
    for (std::size_t i = 1; i < addresses->size(); ++i) {
      const std::string& address = (*addresses)[i];
      v1::ClusterStatus ignored;
      const Status reply = manager.ChannelTo(address)->Call(manager_rpc::kGetStatus.path,
                                                            v1::Nothing(), ignored, 500ms);
      if (reply || reply.Is(ErrorCode::kBehind)) continue;
      AddProblem(
          v1::HEALTH_OK, "manager-down",
          fmt::format("the manager at {} cannot take over: {}", address, reply.error().message()),
          "run 'ark up' on its host, or strike it from cluster.json");
    }
  }

  void AddAttachments(const std::string& ark_dir, ManagerClient& manager) {
    if (!answered_) return;
    const std::vector<NbdClaim> claims = ListClaims(ark_dir, "").value_or(std::vector<NbdClaim>());
    const auto list = manager.Call(manager_rpc::kListVolumes, {}, kStatusLimit);
    if (!list) return;
    for (const v1::VolumeRecord& volume : list->volumes()) {
      if (volume.has_holder()) attached_.push_back(volume);
    }
    for (const NbdClaim& claim : SupersededClaims(claims, *list)) {
      AddProblem(
          v1::HEALTH_OK, "gateway-refuses",
          fmt::format("volume '{}' has had another writer since {} wrote it, so the NBD "
                      "gateway refuses writes from {}",
                      claim.volume, claim.client.Describe(),
                      claim.client.IsDirect() ? "that process" : "every client"),
          claim.client.IsDirect()
              ? "stop it"
              : fmt::format("stop that client and whatever it served, and run 'ark nbd release {}'",
                            claim.volume));
    }
  }

  bool stopped() const { return stopped_; }
  // What `ark wait` waits for.
  std::optional<std::string> Outstanding() const {
    if (health_ != v1::HEALTH_OK) {
      return problems_.empty() ? std::string(Health()) : Describe(problems_.front());
    }
    if (!status_.work().empty()) return status_.work(0);
    return std::nullopt;
  }

  Json AsJson() const {
    Json daemons = Json::Array();
    for (const DaemonRow& row : rows_) {
      Json daemon = Json::Object({{"name", row.name},
                                  {"role", row.role},
                                  {"pid", row.pid},
                                  {"state", row.state},
                                  {"path", row.path}});
      if (row.member != nullptr) {
        daemon.Set("host", row.member->host());
        daemon.Set("capacity", row.member->capacity_bytes());
        daemon.Set("used", row.member->used_bytes());
      }
      daemons.Push(daemon);
    }
    Json problems = Json::Array();
    for (const v1::ClusterProblem& problem : problems_) {
      problems.Push(Json::Object({{"severity", Severity(problem.severity())},
                                  {"kind", problem.kind()},
                                  {"summary", problem.summary()},
                                  {"advice", problem.advice()}}));
    }
    Json attachments = Json::Array();
    for (const v1::VolumeRecord& volume : attached_) {
      attachments.Push(Json::Object({{"volume", volume.name()},
                                     {"agent", volume.holder().agent()},
                                     {"program", volume.holder().program()},
                                     {"path", PathOf(volume.holder())}}));
    }
    const auto known = [this](std::uint64_t number) { return answered_ ? Json(number) : Json(); };
    return Json::Object({{"health", Health()},
                         {"nbd_socket", nbd_socket_},
                         {"attachments", attachments},
                         {"daemons", daemons},
                         {"transports", TransportsAsJson(status_)},
                         {"problems", problems},
                         {"work", std::vector(status_.work().begin(), status_.work().end())},
                         {"volumes", known(status_.volumes())},
                         {"capacity", known(status_.capacity_bytes())},
                         {"used", known(status_.used_bytes())}});
  }

  std::string AsText() const {
    std::string text = fmt::format("Health: {}\n", Health());
    for (const v1::ClusterProblem& problem : problems_) {
      text += fmt::format("  {}: {}\n", Severity(problem.severity()), Describe(problem));
    }
    for (const std::string& work : status_.work()) text += fmt::format("  working: {}\n", work);
    if (answered_) {
      text += fmt::format("Volumes: {}\nDevices: {} of {} used, counting every replica\n",
                          status_.volumes(), FormatSize(status_.used_bytes()),
                          FormatSize(status_.capacity_bytes()));
    }
    Table table{{"NAME", "ROLE", "STATE", "PID", "USED", "PATH"}};
    for (const DaemonRow& row : rows_) {
      const bool sized = row.member != nullptr && row.member->capacity_bytes() != 0;
      table.push_back({row.name, row.role, row.state, row.pid ? std::to_string(*row.pid) : "-",
                       sized ? fmt::format("{} of {}", FormatSize(row.member->used_bytes()),
                                           FormatSize(row.member->capacity_bytes()))
                             : "-",
                       row.path});
    }
    Table attachments{{"ATTACHED", "AGENT", "PROGRAM", "PATH"}};
    for (const v1::VolumeRecord& volume : attached_) {
      const v1::WriterHolder& holder = volume.holder();
      attachments.push_back({volume.name(), holder.agent(), holder.program(), PathOf(holder)});
    }
    return text + "\n" + FormatTable(table) +
           (attached_.empty() ? "" : "\n" + FormatTable(attachments)) + TransportsAsText(status_);
  }

 private:
  static std::string PathOf(const v1::WriterHolder& holder) {
    return holder.program() == "nbdkit" ? "gateway" : "native";
  }
  static std::string_view Severity(v1::ClusterHealth health) {
    if (health == v1::HEALTH_OK) return "warning";
    return health == v1::HEALTH_DEGRADED ? "degraded" : "unavailable";
  }
  static std::string Describe(const v1::ClusterProblem& problem) {
    return problem.summary() + (problem.advice().empty() ? "" : "; " + problem.advice());
  }
  std::string_view Health() const { return health_ == v1::HEALTH_OK ? "ok" : Severity(health_); }

  void AddProblem(v1::ClusterHealth severity, const std::string& kind, const std::string& summary,
                  const std::string& advice) {
    v1::ClusterProblem& problem = problems_.emplace_back();
    problem.set_severity(severity);
    problem.set_kind(kind);
    problem.set_summary(summary);
    problem.set_advice(advice);
    health_ = std::max(health_, severity);
  }

  // A node's manager is not `alone`: another may lead.
  void AddProcess(const Daemon& daemon, bool alone) {
    Sighting seen = daemon.Look();
    if (seen.state == DaemonState::kDying) seen = {};
    const std::string state(NameOf(seen.state));
    rows_.push_back({daemon.name, daemon.role, seen.pid, state, daemon.path});
    if (seen.state == DaemonState::kRunning) return;
    const bool control = alone && (daemon.role == "etcd" || daemon.role == "manager");
    AddProblem(control ? v1::HEALTH_UNAVAILABLE : v1::HEALTH_DEGRADED, "daemon-" + state,
               fmt::format("{} is {}{}", daemon.name, state,
                           control || daemon.role == "agent"
                               ? ", so no volume can be opened, though running guests carry on"
                               : ""),
               seen.pid ? fmt::format("run 'kill -CONT {}'", *seen.pid)
                        : fmt::format("see {} and run 'ark up'", daemon.LogPath()));
  }

  void AskManager(ManagerClient& manager) {
    auto answer = manager.Call(manager_rpc::kGetStatus, {}, kStatusLimit);
    if (!answer) {
      AddProblem(v1::HEALTH_UNAVAILABLE, "manager-unreachable", answer.error().message(), "");
      return;
    }
    answered_ = true;
    status_ = std::move(*answer);
    health_ = std::max(health_, status_.health());
    problems_.insert(problems_.end(), status_.problems().begin(), status_.problems().end());
    if (rows_.empty())
      rows_.push_back({.name = status_.leader(), .role = "manager", .state = "running"});
    for (const v1::MemberStatus& member : status_.members()) AddMember(member);
  }

  void AddMember(const v1::MemberStatus& member) {
    std::string state = member.state();
    if (state == "up") state = "running";
    const auto row = std::ranges::find_if(rows_, [&](const DaemonRow& known) {
      return known.role == member.role() && known.name == member.name();
    });
    if (row == rows_.end()) {
      rows_.push_back({member.name(), member.role(), std::nullopt, state, member.path(), &member});
      return;
    }
    // A device that was replaced may linger under the name of its successor.
    if (row->member != nullptr && row->member->id() > member.id()) return;
    row->member = &member;
    if (row->state != "dead" && row->state != "frozen") row->state = state;
  }

  v1::ClusterStatus status_;
  v1::ClusterHealth health_ = v1::HEALTH_OK;
  std::vector<v1::ClusterProblem> problems_;
  std::vector<DaemonRow> rows_;
  std::vector<v1::VolumeRecord> attached_;
  std::optional<std::string> nbd_socket_;
  bool answered_ = false;
  bool stopped_ = false;  // By `ark down`.
};

Error NotRunning(const std::string& ark_dir) {
  return {ErrorCode::kUnavailable,
          fmt::format("the cluster in {} is not running; start it with 'ark up'", ark_dir)};
}

Status ShowStatus(Invocation& call) {
  ManagerClient manager(call.ark_dir());
  Survey survey;
  ARK_TRY(survey.Take(call.ark_dir(), manager));
  survey.AddAttachments(call.ark_dir(), manager);
  survey.CheckStandbys(manager);
  call.Report(survey.AsJson(), survey.AsText());
  if (survey.stopped()) return NotRunning(call.ark_dir());
  return {};
}

Status Wait(Invocation& call) {
  std::optional<Duration> limit;
  if (call.Has("--timeout")) {
    ARK_ASSIGN(limit, call.Interval("--timeout"));
  }
  const BootTime began = SystemClock().Now();
  ManagerClient manager(call.ark_dir());
  ProgressBar bar("Waiting");
  while (true) {
    Survey survey;
    ARK_TRY(survey.Take(call.ark_dir(), manager));
    if (survey.stopped()) return NotRunning(call.ark_dir());
    const auto outstanding = survey.Outstanding();
    if (!outstanding) break;
    if (limit && SystemClock().Now() - began >= *limit) {
      return Error(ErrorCode::kTimedOut,
                   fmt::format("timed out after {} waiting for the cluster: {}",
                               FormatDuration(*limit), *outstanding));
    }
    bar.Say(*outstanding);
    std::this_thread::sleep_for(kWaitInterval);
  }
  bar.Erase();
  call.Report(Json::Object({{"health", "ok"}}), "The cluster is healthy and has no work left.");
  return {};
}

const CommandFamily kFamily(Section::kLocalCluster, [] {
  return std::vector<Command>{{"status", "Show the cluster's health and daemons", ShowStatus},
                              {"wait",
                               "Wait until it is healthy, with no repair, fill or freeing left",
                               Wait,
                               {Option("--timeout", "SECONDS", "Fail after this long")}}};
});

}  // namespace
}  // namespace ark
