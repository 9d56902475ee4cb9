#include <filesystem>
#include <iostream>

#include "ark-store/daemon.h"
#include "base/daemon.h"
#include "base/flags/daemon_flags.h"
#include "base/flags/monitoring_flags.h"
#include "base/text/quantities.h"
#include "base/units.h"
#include "proto/control/daemon_security.h"

namespace ark {
namespace {

constexpr std::uint64_t kQuotaBytesMin = kMiB;

Result<std::uint64_t> ParseQuota(std::string_view text) {
  ARK_ASSIGN(const std::uint64_t bytes, ParseSize(text));
  if (bytes < kQuotaBytesMin) return Error(ErrorCode::kInvalid, "it must be at least 1M");
  return bytes;
}

void AddOptions(CLI::App& app, StoreDaemonOptions& options) {
  AddAddresses(app, "--manager", options.managers, "The managers");
  app.add_option("--dir", options.ark_dir, "Or the folder whose cluster.json lists them")
      ->type_name("FOLDER");
  AddAddress(app, "--listen", options.rpc_address,
             "Where agents and managers reach it; port 0 picks one");
  AddAddress(app, "--data-listen", options.data_address,
             "Where points are read; by default a free port of the same host");
  app.add_option("--data", options.folder, "The store's folder; made if missing")
      ->type_name("FOLDER")
      ->required();
  app.add_option("--layers", options.layer_folder, "Another folder, for merged layers")
      ->type_name("FOLDER");
  app.add_option("--key-file", options.key_file, "Encrypts a new store; see 'ark key create'")
      ->type_name("FILE");
  AddParsed(app, "--store-size", options.quota_bytes, ParseQuota,
            "The most that history may take, such as 500G")
      ->type_name("SIZE");
  app.add_option("--name", options.name, "Unique in the cluster; by default the host's name");
  app.add_option("--host", options.host, "The machine; by default the host's name");
}

int Fail(const std::string& message, int status) {
  std::cerr << "error: " << message << "\n";
  return status;
}

int Main(int argc, char** argv) {
  StoreDaemonOptions options{
      .name = ThisHostName(), .host = ThisHostName(), .rpc_address = "127.0.0.1:0"};
  CLI::App app("Keeps the history of Ark volumes, and serves their past points.", "ark-store");
  AddOptions(app, options);
  Monitoring monitoring;
  AddMonitoringFlags(app, monitoring);
  if (const auto status = ParseDaemonFlags(app, argc, argv)) return *status;
  if (options.data_address.empty()) {
    options.data_address = options.rpc_address.substr(0, options.rpc_address.rfind(':')) + ":0";
  }
  for (std::string* path : {&options.folder, &options.layer_folder, &options.key_file}) {
    if (!path->empty()) *path = std::filesystem::absolute(*path);
  }
  InitDaemon(options.name);
  const Status secured =
      SecureDaemon(options.ark_dir, Role::kStorage, options.managers, options.folder);
  if (!secured) return Fail(secured.error().message(), 1);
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
