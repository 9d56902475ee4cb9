#include <unistd.h>

#include <CLI/CLI.hpp>
#include <array>
#include <filesystem>
#include <iostream>

#include "ark-store/daemon.h"
#include "base/daemon_flags.h"
#include "base/text/quantities.h"
#include "base/units.h"

namespace ark {
namespace {

constexpr std::uint64_t kQuotaBytesMin = kMiB;

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

int Fail(const std::string& message, int status) {
  std::cerr << "error: " << message << "\n";
  return status;
}

int Main(int argc, char** argv) {
  StoreDaemonOptions options{.name = HostName(), .host = HostName(), .rpc_address = "127.0.0.1:0"};
  std::string quota;
  CLI::App app("Keeps the history of Ark volumes, and serves their past points", "ark-store");
  app.set_version_flag("--version", "ark-store " ARK_VERSION);
  app.add_option("--data", options.folder, "The store's folder; made if missing")->required();
  app.add_option("--layers", options.layer_folder, "Another folder, for merged layers");
  app.add_option("--key-file", options.key_file, "Encrypts a new store; see 'ark key create'");
  app.add_option("--store-size", quota, "The most that history may take, such as 500G");
  app.add_option("--name", options.name, "Unique in the cluster")->capture_default_str();
  app.add_option("--host", options.host, "The machine's name")->capture_default_str();
  app.add_option("--listen", options.rpc_address, "HOST:PORT for gRPC")->capture_default_str();
  app.add_option("--data-listen", options.data_address,
                 "HOST:PORT for reading points; by default a free port of the same host");
  app.add_option("--dir", options.ark_dir, "The folder with cluster.json");
  app.add_option("--manager", options.managers, "The managers' addresses, in place of --dir")
      ->delimiter(',');
  Monitoring monitoring;
  AddMonitoringFlags(app, monitoring);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (!quota.empty()) {
    const auto bytes = ParseSize(quota);
    if (!bytes) return Fail("--store-size: " + bytes.error().message(), 2);
    if (*bytes < kQuotaBytesMin) return Fail("--store-size must be at least 1M", 2);
    options.quota_bytes = *bytes;
  }
  if (options.data_address.empty()) {
    options.data_address = options.rpc_address.substr(0, options.rpc_address.rfind(':')) + ":0";
  }
  for (std::string* path : {&options.folder, &options.layer_folder, &options.key_file}) {
    if (!path->empty()) *path = std::filesystem::absolute(*path);
  }
  InitDaemon(options.name);
  const Status monitored = StartMonitoring(monitoring, "ark-store", options.name);
  if (!monitored) return Fail(monitored.error().message(), 1);
  const Status ran = RunStoreDaemon(options, WaitForTermination);
  return ran ? 0 : Fail(ran.error().message(), 1);
}

}  // namespace
}  // namespace ark

int main(int argc, char** argv) try {
  return ark::Main(argc, argv);
} catch (const std::exception& error) {
  return ark::Fail(error.what(), 1);
}
