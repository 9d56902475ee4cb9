#include <fmt/core.h>

#include <cstdlib>

#include "base/daemon.h"
#include "base/flags/daemon_flags.h"
#include "base/flags/monitoring_flags.h"
#include "base/text/quantities.h"
#include "chunk-server/daemon/daemon.h"
#include "chunk-server/daemon/tuning.h"
#include "proto/control/daemon_security.h"

namespace ark {
namespace {

void AddOptions(CLI::App& app, ChunkOptions& options) {
  DeviceOptions& device = options.device;
  app.add_option("--device", device.path, "A block device or a preallocated file")
      ->type_name("PATH")
      ->required();
  AddParsed(app, "--create", device.create_bytes, ParseSize,
            "Make a file of this size if the device does not exist")
      ->type_name("SIZE");
  app.add_flag("--prefill", device.prefill, "Write zeros over all of the file that is made");
  app.add_option("--threads", device.threads,
                 "Cut a new device into this many shares, each with its own thread and port")
      ->check(CLI::Range(1U, kThreadsMax));
  // In a file it would be forgotten, and erase whatever disk next appears under the device's name.
  app.add_flag("--force", device.force,
               "Erase the device unless it is a working member of this cluster")
      ->configurable(false);
  CLI::App& cluster = *app.add_option_group("Cluster")->require_option(1);
  AddAddresses(cluster, "--manager", options.managers, "The managers");
  cluster.add_option("--dir", options.ark_dir, "Or the folder whose cluster.json lists them")
      ->type_name("FOLDER");
  AddAddress(app, "--listen", options.listen,
             "Where others reach the first thread; port 0 picks free ones");
  app.add_option("--host", options.host,
                 "Replicas are kept on different hosts; by default the host's name");
  app.add_option("--rack", options.rack, "The host's rack");
  app.add_option("--name", options.name, "What to call the device in reports");
  AddParsed(app, "--cpus", options.cpus, ParseUsableCpus,
            "Pin the threads to these CPUs in turn, as in 2,4-7")
      ->type_name("LIST");
  AddParsed(app, "--poll", options.spin, ParsePoll,
            "Poll for this long after each event instead of sleeping")
      ->type_name("DURATION");
  AddParsed(app, "--memory-limit", options.memory_bytes, ParseSize,
            "Stay inside this much memory, by holding less and by making requests wait")
      ->type_name("SIZE");
}

}  // namespace
}  // namespace ark

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  ark::ChunkOptions options;
  options.host = ark::ThisHostName();
  CLI::App app("Serves one device to an Ark cluster.", "ark-chunk");
  ark::AddOptions(app, options);
  ark::Monitoring monitoring;
  ark::AddMonitoringFlags(app, monitoring);
  if (const auto status = ark::ParseDaemonFlags(app, argc, argv, app.get_option("--device"))) {
    return *status;
  }
  // Its credential and the host's choice of RDMA are there, also when --manager is given.
  if (const char* folder = secure_getenv("ARK_DIR"); folder != nullptr && options.ark_dir.empty()) {
    options.ark_dir = folder;
  }
  ark::InitDaemon("ark-chunk");
  ark::Status started = ark::SecureDaemon(options.ark_dir, ark::Role::kStorage, options.managers);
  if (started) started = ark::StartMonitoring(monitoring, "ark-chunk", options.name);
  if (!started) {
    fmt::print(stderr, "error: {}\n", started.error().message());
    return 1;
  }
  ark::RunChunkDaemon(options);
}
