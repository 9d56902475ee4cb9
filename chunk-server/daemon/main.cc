#include <fmt/core.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <array>
#include <climits>

#include "base/daemon_flags.h"
#include "base/text/quantities.h"
#include "chunk-server/daemon/daemon.h"
#include "chunk-server/daemon/tuning.h"

namespace ark {
namespace {

constexpr int kUsageExitCode = 2;

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// An option whose text `parse` turns into `target`.
template <typename Target, typename Parse>
CLI::Option* AddParsed(CLI::App& app, const std::string& flag, Target& target, Parse parse,
                       const std::string& help) {
  const auto store = [flag, &target, parse](const std::string& text) {
    const auto value = parse(text);
    if (!value) throw CLI::ValidationError(flag, value.error().message());
    target = *value;
  };
  return app.add_option_function<std::string>(flag, store, help);
}

void AddOptions(CLI::App& app, ChunkOptions& options) {
  DeviceOptions& device = options.device;
  app.set_version_flag("--version", "ark-chunk " ARK_VERSION);
  app.add_option("--device", device.path, "A block device or a preallocated file")->required();
  AddParsed(app, "--create", device.create_bytes, ParseSize,
            "Make a file of this size if the device does not exist")
      ->type_name("SIZE");
  app.add_flag("--prefill", device.prefill, "Write zeros over all of the file that is made");
  app.add_option("--threads", device.threads,
                 "Cut a new device into this many shares, each with its own thread and port")
      ->check(CLI::Range(1U, kThreadsMax));
  app.add_flag("--force", device.force,
               "Erase the device unless it is a working member of this cluster");
  CLI::App& cluster = *app.add_option_group("Cluster")->require_option(1);
  cluster.add_option("--manager", options.managers, "The managers, as HOST:PORT[,HOST:PORT...]")
      ->delimiter(',');
  cluster.add_option("--dir", options.ark_dir, "The folder whose cluster.json lists them");
  app.add_option("--listen", options.listen, "The first thread's HOST:PORT; port 0 picks free ones")
      ->capture_default_str();
  app.add_option("--host", options.host, "Replicas are kept on different hosts")
      ->capture_default_str();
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
  options.host = ark::HostName();
  CLI::App app("Serves one device to an Ark cluster.", "ark-chunk");
  ark::AddOptions(app, options);
  ark::Monitoring monitoring;
  ark::AddMonitoringFlags(app, monitoring);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : ark::kUsageExitCode;
  }
  ark::InitDaemon("ark-chunk");
  if (const auto started = ark::StartMonitoring(monitoring, "ark-chunk", options.name); !started) {
    fmt::print(stderr, "error: {}\n", started.error().message());
    return 1;
  }
  ark::RunChunkDaemon(options);
}
