// What `ark doctor` learns from the managers. They ask etcd, which this host need not reach.

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "base/text/quantities.h"
#include "base/units.h"
#include "cli/operations/doctor/checks.h"
#include "proto/control/admin_client.h"

namespace ark::doctor {
namespace {

constexpr Duration kCallLimit = 5s;
// A time read off one host's log is then a tenth of a second out in another's history.
constexpr Duration kSkewMax = 100ms;
// A failover waits for etcd.
constexpr Duration kEtcdSlow = 100ms;
// Three quarters of etcd's default quota.
constexpr std::uint64_t kEtcdBytesMax = 1536 * kMiB;

// Returns whether it answers.
bool CheckManager(RpcChannel& channel, const std::string& address, Findings& findings) {
  v1::Inspection reply;
  Duration skew{};
  Duration doubt = Duration::max();
  // The first call also connects.
  for (int round = 0; round < 3; ++round) {
    const WallTime asked = SystemClock().WallNow();
    const Status answered =
        channel.Call(manager_rpc::kInspect.path, v1::InspectRequest(), reply, kCallLimit);
    if (!answered) {
      findings.push_back({"manager", address, Verdict::kWarning, answered.error().message(),
                          answered.Is(ErrorCode::kUnsupported)
                              ? "upgrade the managers first, and then the other hosts"
                              : "start it, or take it out of cluster.json"});
      return false;
    }
    const Duration half = (SystemClock().WallNow() - asked) / 2;
    if (half >= doubt) continue;
    doubt = half;
    skew = asked + half - WallTime(Duration(reply.now_ns()));
  }
  findings.push_back({"manager", address, Verdict::kOk, "release " + reply.release()});
  if (reply.release() != ARK_VERSION) {
    findings.back().verdict = Verdict::kWarning;
    findings.back().summary += ", and this host has " ARK_VERSION;
    findings.back().advice = "finish the upgrade";
  }
  if (std::chrono::abs(skew) - doubt > kSkewMax) {
    findings.push_back({"clock-skew", address, Verdict::kWarning,
                        fmt::format("this host's clock is {} {} the manager's",
                                    FormatRoughDuration(std::chrono::abs(skew)),
                                    skew > Duration() ? "ahead of" : "behind"),
                        "synchronise all hosts to the same time servers"});
  } else {
    findings.push_back({"clock-skew", address, Verdict::kOk,
                        "at most " + FormatRoughDuration(std::chrono::abs(skew) + doubt)});
  }
  return true;
}

Finding JudgeMember(const v1::EtcdEndpoint& member) {
  const auto finding = [&](Verdict verdict, std::string summary, std::string advice = "") {
    return Finding{"etcd-member", member.address(), verdict, std::move(summary), std::move(advice)};
  };
  if (!member.failure().empty()) return finding(Verdict::kWarning, member.failure(), "start it");
  std::pair<int, int> version;
  char dot = 0;
  std::istringstream(member.version()) >> version.first >> dot >> version.second;
  if (version < std::pair(3, 4)) {
    return finding(Verdict::kFailed, "version " + member.version(), "use etcd 3.4 or later");
  }
  if (!member.has_leader()) {
    return finding(Verdict::kWarning, "it has no leader", "check that it reaches the others");
  }
  const char* const tidy = "run 'etcdctl defrag', and then 'etcdctl alarm disarm'";
  if (!member.alarms().empty()) {
    return finding(Verdict::kFailed, fmt::format("{}", fmt::join(member.alarms(), "; ")), tidy);
  }
  std::string summary = fmt::format("version {}, holds {}, answers in {}", member.version(),
                                    FormatSize(member.database_bytes()),
                                    FormatRoughDuration(Duration(member.answer_ns())));
  if (member.database_bytes() > kEtcdBytesMax) {
    return finding(Verdict::kWarning, summary + "; its default quota is 2 GiB", tidy);
  }
  if (Duration(member.answer_ns()) > kEtcdSlow) {
    return finding(Verdict::kWarning, summary, "give it a quiet disk and CPU, near the managers");
  }
  return finding(Verdict::kOk, summary);
}

void CheckEtcd(RpcChannel& manager, Findings& findings) {
  v1::InspectRequest request;
  request.set_etcd(true);
  v1::Inspection reply;
  if (const Status asked = manager.Call(manager_rpc::kInspect.path, request, reply, kCallLimit);
      !asked) {
    findings.push_back({"etcd", "", Verdict::kSkipped, asked.error().message()});
    return;
  }
  int working = 0;
  for (const v1::EtcdEndpoint& member : reply.etcd()) {
    findings.push_back(JudgeMember(member));
    working += member.has_leader() ? 1 : 0;
  }
  Finding quorum{"etcd", "", Verdict::kOk,
                 fmt::format("{} of {} members work", working, reply.etcd_size())};
  if (working == 0) {
    quorum.verdict = Verdict::kFailed;
    quorum.summary += ", so nothing can be opened or fail over";
    quorum.advice = "start a majority of them";
  } else if (2 * (working - 1) <= reply.etcd_size() &&
             !reply.etcd(0).address().starts_with("unix:")) {
    quorum.verdict = Verdict::kWarning;
    quorum.summary += ", so the loss of one would stop failover";
    quorum.advice = "run three, on different hosts, and give the managers all their addresses";
  }
  findings.push_back(std::move(quorum));
}

}  // namespace

std::vector<std::string> CheckCluster(const std::string& ark_dir, const std::string& host,
                                      bool expected, Findings& findings) {
  ManagerClient client(ark_dir);
  const Result<std::vector<std::string>> addresses = client.Addresses();
  if (!addresses) {
    const bool absent = addresses.Is(ErrorCode::kUnavailable);
    findings.push_back({"cluster", "", absent && !expected ? Verdict::kSkipped : Verdict::kFailed,
                        addresses.error().message(),
                        absent ? "" : "mend that file, or run this as a user who may read it"});
    if (absent && expected) findings.back().advice = "run 'ark up'";
    return {};
  }
  std::vector<std::string> answering;
  for (const std::string& address : *addresses) {
    if (CheckManager(*client.ChannelTo(address), address, findings)) answering.push_back(address);
  }
  if (answering.empty()) {
    findings.push_back({"cluster", "", Verdict::kFailed,
                        "no manager answers, so etcd and the other clocks are unchecked",
                        "start a manager, or check the network"});
    return {};
  }
  CheckEtcd(*client.ChannelTo(answering.front()), findings);

  std::vector<std::string> devices;
  const auto topology = ManagerClient(answering).Call(manager_rpc::kGetTopology, {}, kCallLimit);
  if (!topology) {
    findings.push_back({"cluster", "", Verdict::kFailed, topology.error().message(),
                        "mend etcd, and see the managers' logs"});
    return devices;
  }
  for (const v1::DeviceInfo& device : topology->devices()) {
    // A relative path means something only in the daemon's working folder.
    const std::string& path = device.record().path();
    if (device.record().host() == host && path.starts_with('/')) devices.push_back(path);
  }
  return devices;
}

}  // namespace ark::doctor
