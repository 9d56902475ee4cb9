// ark up, ark down

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <tuple>

#include "base/epoll_reactor.h"
#include "base/tcp.h"
#include "base/text/quantities.h"
#include "chunk-server/daemon/tuning.h"
#include "cli/command.h"
#include "cli/local/membership.h"
#include "cli/local/supervisor.h"
#include "proto/control/credential.h"
#include "proto/credential_path.h"

namespace ark {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kStoresByDefault = 2;
constexpr std::uint64_t kDeviceBytesMin = 16 * kMiB;

Error NotLocal(const std::string& ark_dir) {
  return {ErrorCode::kExists,
          fmt::format("{} configures a cluster that 'ark up' did not make; set ARK_DIR to another "
                      "folder for a one-machine cluster",
                      ark_dir)};
}

Status ApplyDeviceOptions(Invocation& call, Layout& layout) {
  if (call.Has("--chunk-servers")) {
    ARK_ASSIGN(layout.chunk_servers, call.Number("--chunk-servers", 0, kLocalDaemonsOfRoleMax));
  }
  if (call.Has("--chunk-threads")) {
    ARK_ASSIGN(layout.chunk_threads, call.Number("--chunk-threads", 1, kLocalDaemonsOfRoleMax));
  }
  if (call.Has("--device-size")) {
    ARK_ASSIGN(layout.device_bytes, call.Size("--device-size"));
  }
  if (layout.device_bytes < kDeviceBytesMin * layout.chunk_threads) {
    return call.WrongUsage(fmt::format("a --device-size of {} is too small; give at least {}",
                                       FormatSize(layout.device_bytes),
                                       FormatSize(kDeviceBytesMin * layout.chunk_threads)));
  }
  layout.prefill |= call.Has("--prefill");
  return {};
}

Status ApplyTuningOptions(Invocation& call, Layout& layout) {
  const auto blame = [&call](std::string_view option, const Error& error) {
    return call.WrongUsage(fmt::format("{}: {}", option, error.message()));
  };
  if (call.Has("--chunk-cpus")) {
    const std::string& text = call.Text("--chunk-cpus");
    auto cpus = text == "any" ? std::vector<unsigned>() : ParseUsableCpus(text);
    if (!cpus) return blame("--chunk-cpus", cpus.error());
    layout.chunk_cpus = std::move(*cpus);
  }
  if (call.Has("--chunk-poll")) {
    const Result<Duration> poll = ParsePoll(call.Text("--chunk-poll"));
    if (!poll) return blame("--chunk-poll", poll.error());
    layout.chunk_poll = *poll;
  }
  if (call.Has("--chunk-memory")) {
    ARK_ASSIGN(layout.chunk_memory_bytes, call.Size("--chunk-memory"));
  }
  std::uint64_t threads = layout.chunk_threads;
  for (const AddedDevice& device : layout.devices) threads = std::max(threads, device.threads);
  const Status enough = CheckMemoryLimit(layout.chunk_memory_bytes, threads);
  return enough ? enough : blame("--chunk-memory", enough.error());
}

Status ApplyStoreOptions(Invocation& call, bool first, Layout& layout) {
  if (call.Has("--store-size")) {
    ARK_ASSIGN(layout.store_bytes, call.Size("--store-size"));
  }
  std::vector<std::string> folders;
  for (const std::string& folder : call.All("--store-path")) {
    if (folder.empty()) return call.WrongUsage("--store-path is empty; name a folder");
    std::error_code ignored;
    folders.push_back((fs::absolute(folder, ignored) / "").lexically_normal().parent_path());
  }
  std::uint64_t count = first ? kStoresByDefault : layout.store_paths.size();
  if (folders.size() > 1) count = folders.size();
  if (call.Has("--stores")) {
    ARK_ASSIGN(count, call.Number("--stores", 0, kLocalDaemonsOfRoleMax));
  }
  if (folders.size() > 1 && folders.size() != count) {
    return call.WrongUsage("give --store-path once, or once for each store");
  }
  layout.store_paths.resize(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::string name = fmt::format("store-{}", i + 1);
    if (!folders.empty()) {
      layout.store_paths[i] = folders.size() > 1 ? folders[i] : folders[0] + "/" + name;
    } else if (layout.store_paths[i].empty()) {
      layout.store_paths[i] = name;
    }
  }
  return {};
}

Status ApplyMetricsOption(Invocation& call, Layout& layout) {
  if (!call.Has("--metrics-listen")) return {};
  const std::string& address = call.Text("--metrics-listen");
  const std::size_t colon = address.rfind(':');
  const char* const end = address.data() + address.size();
  const auto port = std::from_chars(address.data() + (colon + 1), end, layout.metrics_port);
  if (colon == std::string::npos || port.ec != std::errc() || port.ptr != end ||
      layout.metrics_port > kMetricsPortMax) {
    return call.WrongUsage(fmt::format("--metrics-listen: {} is not HOST:PORT with a port up to {}",
                                       Quote(address), kMetricsPortMax));
  }
  layout.metrics_host = address.substr(0, colon);
  // Now, or every daemon would fail at its next start.
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  const auto listener = TcpNetwork(*reactor).Listen(layout.metrics_host + ":0", [](auto) {});
  if (!listener) return call.WrongUsage("--metrics-listen: " + listener.error().message());
  return {};
}

// Options that are not given keep the values that they had.
Result<Layout> ChooseLayout(Invocation& call, const std::optional<Layout>& old) {
  Layout layout = old.value_or(Layout{});
  ARK_TRY(ApplyDeviceOptions(call, layout));
  ARK_TRY(ApplyTuningOptions(call, layout));
  ARK_TRY(ApplyStoreOptions(call, !old, layout));
  ARK_TRY(ApplyMetricsOption(call, layout));
  if (!old) layout.first_chunk_servers = layout.chunk_servers;
  return layout;
}

// New options may add daemons, but must not leave one, or its data, behind.
Status CheckNothingIsDropped(const std::string& ark_dir, const Layout& old, const Layout& next) {
  const std::vector<Daemon> kept = DaemonsOf(ark_dir, next);
  for (const Daemon& daemon : DaemonsOf(ark_dir, old)) {
    if (std::ranges::count(kept, daemon.path, &Daemon::path) > 0) continue;
    if (PathExists(daemon.path) || daemon.Look().state != DaemonState::kDead) {
      return Error(ErrorCode::kExists,
                   fmt::format("these options would abandon {} and its data in {}; run 'ark up' "
                               "without them, or set ARK_DIR to another folder for a new cluster",
                               daemon.name, daemon.path));
    }
  }
  if (old.chunk_threads != next.chunk_threads) {
    return Error(ErrorCode::kExists,
                 fmt::format("the devices in {} were formatted for --chunk-threads {}; keep that, "
                             "or set ARK_DIR to another folder",
                             ark_dir, old.chunk_threads));
  }
  if (old.device_bytes != next.device_bytes) Note("--device-size applies only to new devices.");
  if (std::tie(old.chunk_cpus, old.chunk_poll, old.chunk_memory_bytes) !=
      std::tie(next.chunk_cpus, next.chunk_poll, next.chunk_memory_bytes)) {
    Note("--chunk-cpus, --chunk-poll and --chunk-memory apply when a chunk server next starts.");
  }
  if (old.store_bytes != next.store_bytes) Note("--store-size applies when a store next starts.");
  if (old.metrics_host != next.metrics_host || old.metrics_port != next.metrics_port) {
    Note("--metrics-listen applies when each daemon next starts.");
  }
  return {};
}

Status Up(Invocation& call) {
  const std::string& ark_dir = call.ark_dir();
  // Wrong usage leaves nothing behind.
  ARK_TRY(ChooseLayout(call, std::nullopt));
  ARK_TRY(MakePrivateFolder(ark_dir));
  ARK_ASSIGN(const Fd lock, LockFolder(ark_dir));
  ARK_ASSIGN(const std::optional<Layout> old, LoadLayout(ark_dir));
  const bool ran_before = PathExists(ark_dir + "/etcd");
  // Those of `ark up` name no managers.
  const bool joined = OwnCredential() != nullptr && !OwnCredential()->managers().empty() &&
                      PathExists(AuthorityPath(ark_dir));
  if (!old && !ran_before && (joined || PathExists(ConfigPath(ark_dir)))) return NotLocal(ark_dir);
  ARK_ASSIGN(const Layout layout, ChooseLayout(call, old));
  if (old) {
    ARK_TRY(CheckNothingIsDropped(ark_dir, *old, layout));
    if (!old->node && !ran_before && PathExists(ark_dir + "/chunk-1.img")) {
      return Error(ErrorCode::kNotFound,
                   fmt::format("{}/etcd is missing, and the devices cannot be used without it; put "
                               "it back, or restore from the stores into another ARK_DIR as "
                               "docs/total-loss.md describes",
                               ark_dir));
    }
  }
  ARK_ASSIGN(const std::vector<std::string> started,
             old || ran_before ? StartLayout(ark_dir, layout) : StartFirstLayout(ark_dir, layout));
  for (const Daemon& daemon : DaemonsOf(ark_dir, layout)) {
    if (daemon.Look().state == DaemonState::kFrozen)
      Note(daemon.name + " is frozen; it was left so.");
  }
  call.Report(Json::Object({{"dir", ark_dir}, {"started", started}}),
              started.empty() ? fmt::format("The cluster in {} is already up.", ark_dir)
                              : fmt::format("Started {}.\nThe cluster in {} is up.",
                                            fmt::join(started, ", "), ark_dir));
  return {};
}

Status Down(Invocation& call) {
  const std::string& ark_dir = call.ark_dir();
  std::vector<std::string> stopped;
  if (PathExists(ark_dir)) {
    ARK_ASSIGN(const Fd lock, LockFolder(ark_dir));
    ARK_ASSIGN(const std::optional<Layout> layout, LoadLayout(ark_dir));
    if (layout) {
      ARK_ASSIGN(stopped, BringDown(DaemonsOf(ark_dir, *layout)));
    } else if (PathExists(ConfigPath(ark_dir))) {
      return NotLocal(ark_dir);
    }
  }
  call.Report(Json::Object({{"dir", ark_dir}, {"stopped", stopped}}),
              stopped.empty() ? fmt::format("No cluster is running in {}.", ark_dir)
                              : fmt::format("Stopped the cluster. Its data stays in {}.", ark_dir));
  return {};
}

const CommandFamily kFamily(Section::kLocalCluster, [] {
  return std::vector<Command>{
      {"up",
       "Start a cluster, or those of its daemons that are dead",
       Up,
       {Option("--chunk-servers", "N", "Each has one device; 0 if every pool is to be in Ceph")
            .Default("3"),
        Option("--stores", "N", "They keep the history").Default("2"),
        Option("--device-size", "SIZE", "Of each chunk server's preallocated file").Default("8G"),
        Option("--store-size", "SIZE", "The most that each store may fill"),
        RepeatedOption("--store-path", "DIR",
                       "Where the stores' folders go; or, repeated, each store's own"),
        Option("--chunk-threads", "N", "Of each chunk server").Default("1"),
        Option("--chunk-cpus", "LIST", "Pin their threads to these CPUs in turn: 2,4-7, or any"),
        Option("--chunk-poll", "DURATION", "How long they poll before sleeping, such as 100us"),
        Option("--chunk-memory", "SIZE", "The most memory that each may use; 0 for no limit"),
        Option("--metrics-listen", "HOST:PORT", "The first port for metrics; 0 picks free ones")
            .Default("127.0.0.1:0"),
        Flag("--prefill", "Write new devices in full, which makes their first writes faster")}},
      {"down", "Stop the cluster and keep its data", Down}};
});

}  // namespace
}  // namespace ark
