// ark doctor

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>
#include <set>

#include "cli/command.h"
#include "cli/local/layout.h"
#include "cli/operations/doctor/checks.h"

namespace ark::doctor {
namespace {

// In the order of Verdict.
constexpr std::array<const char*, 4> kVerdicts{"skipped", "ok", "warning", "failed"};

const char* NameOf(Verdict verdict) { return kVerdicts.at(static_cast<std::size_t>(verdict)); }

// What this host runs.
struct Site {
  std::string host;
  std::vector<Process> daemons{};
  std::set<std::string> devices{};
  bool polling = false;
  bool started = false;  // By `ark up`, and not stopped since.
};

Site SiteOf(const std::string& ark_dir, const Layout& layout) {
  Site site{.host = HostOf(layout), .polling = layout.chunk_poll != Duration()};
  for (const Daemon& daemon : DaemonsOf(ark_dir, layout)) {
    if (daemon.role == "chunk") site.devices.insert(daemon.path);
    const auto pid = daemon.Look().pid;
    site.started = site.started || pid;
    if (pid && daemon.program.starts_with("ark-")) site.daemons.push_back({daemon.name, *pid});
  }
  return site;
}

// Something else than `ark up` starts the daemons here, if there are any.
Site SiteOfProcesses() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  Site site{.host = name.data()};
  std::error_code failure;
  for (std::filesystem::directory_iterator at("/proc", failure);
       !failure && at != std::filesystem::directory_iterator(); at.increment(failure)) {
    const std::string pid = at->path().filename();
    if (pid.find_first_not_of("0123456789") != std::string::npos) continue;
    const std::string program = FirstLine(at->path() / "comm");
    if (program == "ark-manager" || program == "ark-chunk" || program == "ark-store" ||
        program == "ark-agent") {
      site.daemons.push_back({fmt::format("{} {}", program, pid), std::stoi(pid)});
    }
  }
  return site;
}

Findings Examine(const Invocation& call) {
  Findings cluster;
  const Result<std::optional<Layout>> layout = LoadLayout(call.ark_dir());
  if (!layout) {
    cluster.push_back({"cluster", "", Verdict::kFailed, layout.error().message(),
                       "mend that file, or run this as a user who may read it"});
  }
  Site site = layout && *layout ? SiteOf(call.ark_dir(), **layout) : SiteOfProcesses();
  const std::vector<std::string> known =
      CheckCluster(call.ark_dir(), site.host, site.started, cluster);
  CheckCredentials(call.ark_dir(), cluster);
  site.devices.insert(known.begin(), known.end());
  site.devices.insert(call.All("--device").begin(), call.All("--device").end());

  Findings findings;
  CheckKernel(!site.devices.empty(), findings);
  CheckClocks(findings);
  CheckLimits(site.daemons, findings);
  CheckCpuIsolation(site.daemons, site.polling, findings);
  for (const std::string& device : site.devices) CheckDevice(device, findings);
  if (site.devices.empty()) {
    findings.push_back({"device", "", Verdict::kSkipped, "this host has none; see --device"});
  }
  CheckReleases(site.daemons, findings);
  CheckQemu(findings);
  findings.insert(findings.end(), cluster.begin(), cluster.end());
  return findings;
}

Status Doctor(Invocation& call) {
  if (std::ranges::count(call.All("--device"), "") > 0) return call.WrongUsage("--device is empty");
  const Findings findings = Examine(call);
  Json checks = Json::Array();
  std::string text;
  for (const Finding& finding : findings) {
    const auto or_null = [](const std::string& value) {
      return value.empty() ? Json() : Json(value);
    };
    checks.Push(Json::Object({{"check", finding.check},
                              {"subject", or_null(finding.subject)},
                              {"verdict", NameOf(finding.verdict)},
                              {"summary", finding.summary},
                              {"advice", or_null(finding.advice)}}));
    text += fmt::format("{:<8} {:<14} {}{}{}\n", NameOf(finding.verdict), finding.check,
                        finding.subject, finding.subject.empty() ? "" : ": ", finding.summary);
    if (!finding.advice.empty()) text += fmt::format("{:<23} -> {}\n", "", finding.advice);
  }
  const Verdict worst = std::ranges::max(findings, {}, &Finding::verdict).verdict;
  call.Report(Json::Object({{"verdict", NameOf(worst)}, {"checks", checks}}), text);
  if (worst != Verdict::kFailed) return {};
  const Finding& first = *std::ranges::find(findings, worst, &Finding::verdict);
  return Error(ErrorCode::kInvalid,
               fmt::format("{} of {} checks failed, first {}{}{}: {}; {}",
                           std::ranges::count(findings, worst, &Finding::verdict), findings.size(),
                           first.check, first.subject.empty() ? "" : " ", first.subject,
                           first.summary, first.advice));
}

const CommandFamily kFamily(Section::kOperations, [] {
  return std::vector<Command>{
      {"doctor",
       "Check this host's kernel, clocks, limits, devices and programs, and etcd",
       Doctor,
       {RepeatedOption("--device", "PATH", "A further device; it is never written to")}}};
});

}  // namespace
}  // namespace ark::doctor
