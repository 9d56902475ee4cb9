// ark metrics config, ark metrics targets

#include <fmt/core.h>

#include <fstream>
#include <sstream>

#include "cli/command.h"
#include "cli/local/installation.h"
#include "cli/local/layout.h"
#include "cli/terminal.h"
#include "proto/access/credentials.h"
#include "proto/credential_path.h"

namespace ark {
namespace {

Result<Layout> LayoutOf(const std::string& ark_dir) {
  ARK_ASSIGN(std::optional<Layout> layout, LoadLayout(ark_dir));
  if (layout) return std::move(*layout);
  return Error(ErrorCode::kNotFound,
               fmt::format("{} runs no daemons; run 'ark up', or list each daemon's "
                           "metrics-listen address as docs/monitoring.md shows",
                           ark_dir));
}

// Prometheus follows the daemons' target files, so a restart on another port needs no reload.
Status Config(Invocation& call) {
  ARK_ASSIGN(const Layout layout, LayoutOf(call.ark_dir()));
  ARK_ASSIGN(const std::string rules, FindMonitoringFile("ark.rules.yml"));
  ARK_ASSIGN(const std::string dashboard, FindMonitoringFile("ark.dashboard.json"));
  const std::string targets = Daemon{.ark_dir = call.ark_dir(), .name = "*"}.TargetPath();
  const Json files = Json::Object({{"files", std::vector{targets}}});
  Json job = Json::Object({{"job_name", "ark"}, {"file_sd_configs", std::vector{files}}});
  std::string tls;
  if (!IsLoopback(layout.metrics_host + ":0")) {
    // The agent keeps this one current.
    const std::string own = CredentialPath(call.ark_dir(), "hypervisor");
    const std::string authority = AuthorityPath(call.ark_dir());
    job.Set("scheme", "https");
    job.Set("tls_config", Json::Object({{"ca_file", authority},
                                        {"cert_file", own},
                                        {"key_file", own},
                                        {"server_name", "member.ark"}}));
    tls = fmt::format(
        "    scheme: https\n    tls_config:\n      ca_file: {0}\n      cert_file: {1}\n"
        "      key_file: {1}\n      server_name: member.ark\n",
        Json(authority).Dump(), Json(own).Dump());
  }
  // YAML takes JSON, both as a whole and for quoting.
  call.Report(
      Json::Object(
          {{"global", Json::Object({{"scrape_interval", "15s"}, {"evaluation_interval", "15s"}})},
           {"rule_files", std::vector{rules}},
           {"scrape_configs", std::vector{job}}}),
      fmt::format(R"(# For a Prometheus that runs on this host, as the cluster's user.
# The Grafana dashboard is {}
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - {}
scrape_configs:
  - job_name: ark
    file_sd_configs:
      - files:
          - {}
{})",
                  Json(dashboard).Dump(), Json(rules).Dump(), Json(targets).Dump(), tls));
  return {};
}

Status Targets(Invocation& call) {
  ARK_ASSIGN(const Layout layout, LayoutOf(call.ark_dir()));
  Json groups = Json::Array();
  Table table{{"DAEMON", "URL"}};
  for (const Daemon& daemon : DaemonsOf(call.ark_dir(), layout)) {
    if (daemon.role == "etcd") continue;
    std::ostringstream text;
    text << std::ifstream(daemon.TargetPath()).rdbuf();
    const std::vector<Json> written = Json::Parse(text.str()).value_or(Json()).Elements();
    if (written.empty()) Note(daemon.name + " has given no address yet; see " + daemon.LogPath());
    for (const Json& group : written) {
      groups.Push(group);
      for (const Json& address : group["targets"].Elements()) {
        const std::string target = address.AsString().value_or("");
        table.push_back({daemon.name, fmt::format("{}://{}/metrics",
                                                  IsLoopback(target) ? "http" : "https", target)});
      }
    }
  }
  call.Report(groups, FormatListing(table));
  return {};
}

const CommandFamily kFamily(Section::kOperations, [] {
  return std::vector<Command>{
      {"metrics config", "Print a Prometheus configuration for this host's daemons", Config},
      {"metrics targets", "List their addresses; --json suits file_sd_configs", Targets}};
});

}  // namespace
}  // namespace ark
