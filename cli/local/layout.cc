#include "cli/local/layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <sstream>

#include "base/cpus.h"
#include "base/text/json.h"
#include "base/text/quantities.h"
#include "cli/local/installation.h"
#include "restore/file_io.h"

namespace ark {
namespace {

constexpr std::string_view kFormat = "ark-local-cluster";
constexpr std::uint64_t kVersion = 1;
constexpr const char* kEtcdSocket = "etcd.sock:0";
constexpr const char* kEtcdPeerSocket = "peer.sock:0";

std::string AnyPort(const Layout& layout) {
  return (layout.node ? layout.node->address : "127.0.0.1") + ":0";
}
std::string HostPrefix(const Layout& layout) { return layout.node ? layout.node->host + "-" : ""; }
// Unique in the cluster.
std::string NumberedName(const Layout& layout, std::string_view kind, std::size_t index) {
  return fmt::format("{}{}-{}", HostPrefix(layout), kind, index + 1);
}

// etcd has no access control here, so it listens on sockets in run/, which only the cluster's owner
// can reach; nor can their addresses be taken while it is away. It wants a port even in these
// names.
Daemon Etcd(const std::string& ark_dir) {
  const std::string path = ark_dir + "/etcd";
  const std::string client = fmt::format("unix://{}", kEtcdSocket);
  const std::string peer = fmt::format("unix://{}", kEtcdPeerSocket);
  Daemon daemon{
      ark_dir,
      "etcd",
      "etcd",
      path,
      "etcd",
      {"--name=ark", "--data-dir=" + path, "--listen-client-urls=" + client,
       "--advertise-client-urls=" + client, "--listen-peer-urls=" + peer,
       "--initial-advertise-peer-urls=" + peer, "--initial-cluster=ark=" + peer,
       "--enable-grpc-gateway=false",
       // A lone member waits out one election before it serves.
       "--heartbeat-interval=50", "--election-timeout=250", "--auto-compaction-mode=revision",
       "--auto-compaction-retention=10000", "--logger=zap", "--log-level=warn"}};
  for (const char* socket : {kEtcdSocket, kEtcdPeerSocket}) {
    daemon.leftovers.push_back(fmt::format("{}/run/{}", ark_dir, socket));
  }
  return daemon;
}

Daemon Manager(const std::string& ark_dir, const Layout& layout) {
  return {ark_dir,
          "manager",
          "manager",
          ark_dir + "/manager",
          "ark-manager",
          {"--name", "manager", "--etcd", fmt::format("unix:{}", kEtcdSocket), "--listen",
           AnyPort(layout), "--write-config", ark_dir, "--data", ark_dir + "/manager",
           "--default-pool", std::to_string(layout.first_chunk_servers), "--expect-stores",
           std::to_string(layout.store_paths.size())},
          {ConfigPath(ark_dir)}};
}

Daemon NodeManager(const std::string& ark_dir, const NodeSettings& node) {
  const std::string name = node.host + "-manager";
  return {ark_dir,
          name,
          "manager",
          ark_dir + "/manager",
          "ark-manager",
          {"--name", name, "--data", ark_dir + "/manager", "--etcd", node.etcd, "--listen",
           fmt::format("{}:{}", node.address, node.manager_port)}};
}

// `threads` counts those of the chunk servers so far.
Daemon ChunkServer(const std::string& ark_dir, const Layout& layout, const std::string& name,
                   const AddedDevice& device, std::size_t& threads) {
  Daemon daemon{
      ark_dir,
      name,
      "chunk",
      device.path,
      "ark-chunk",
      {"--name", name, "--device", device.path, "--threads", std::to_string(device.threads),
       "--dir", ark_dir, "--host", HostOf(layout), "--listen", AnyPort(layout)}};
  if (device.create_bytes != 0) {
    daemon.arguments.push_back(fmt::format("--create={}", device.create_bytes));
    if (layout.prefill) daemon.arguments.emplace_back("--prefill");
  }
  if (!layout.chunk_cpus.empty()) {
    std::vector<unsigned> cpus(device.threads);
    for (unsigned& cpu : cpus) cpu = layout.chunk_cpus[threads++ % layout.chunk_cpus.size()];
    daemon.arguments.push_back("--cpus=" + FormatCpus(cpus));
  }
  if (layout.chunk_poll != Duration()) {
    daemon.arguments.push_back("--poll=" + FormatDuration(layout.chunk_poll));
  }
  if (layout.chunk_memory_bytes != 0) {
    daemon.arguments.push_back(fmt::format("--memory-limit={}", layout.chunk_memory_bytes));
  }
  if (layout.node && !layout.node->rack.empty())
    daemon.arguments.push_back("--rack=" + layout.node->rack);
  return daemon;
}

Daemon Store(const std::string& ark_dir, const Layout& layout, std::size_t index) {
  const std::string name = NumberedName(layout, "store", index);
  const std::string& given = layout.store_paths[index];
  const std::string path = given.starts_with('/') ? given : ark_dir + "/" + given;
  Daemon daemon{ark_dir,
                name,
                "store",
                path,
                "ark-store",
                {"--name", name, "--data", path, "--dir", ark_dir, "--listen", AnyPort(layout),
                 "--host", HostOf(layout), "--data-listen", AnyPort(layout)}};
  if (layout.store_bytes != 0) {
    daemon.arguments.push_back(fmt::format("--store-size={}", layout.store_bytes));
  }
  return daemon;
}

Daemon Agent(const std::string& ark_dir, const Layout& layout) {
  const std::string name = layout.node ? layout.node->host : "agent";
  const std::string path = ark_dir + "/agent";
  return {
      ark_dir,     name,
      "agent",     path,
      "ark-agent", {"--name", name, "--data", path, "--dir", ark_dir, "--listen", AnyPort(layout)}};
}

Daemon Gateway(const std::string& ark_dir, const Layout& layout) {
  const std::string socket = NbdSocketPath(ark_dir);
  // A socket's address has room for 107 bytes, and a daemon's working folder is run/.
  const std::string address = socket.size() < 108 ? socket : NbdSocketPath("/proc/self/cwd/..");
  Daemon daemon{
      ark_dir,
      HostPrefix(layout) + "nbd",
      "nbd",
      socket,
      "nbdkit",
      {"--foreground", "--log=stderr", "--unix", address, "--filter=blocksize-policy",
       "--filter=blocksize", FindPreload("ark-nbdkit.so").value_or("ark-nbdkit.so"),
       "dir=" + ark_dir, "socket=" + socket, "minblock=512", "maxdata=32M", "blocksize-maximum=4M"},
      {socket}};
  for (const std::uint64_t uid : layout.allowed_uids) {
    daemon.arguments.push_back(fmt::format("allow-uid={}", uid));
  }
  return daemon;
}

Daemon Listener(const std::string& ark_dir, const Layout& layout) {
  return {ark_dir,       HostPrefix(layout) + "libvirt",
          "libvirt",     layout.libvirt,
          "ark-libvirt", {"libvirt", "listen", "--connect=" + layout.libvirt}};
}

// A daemon keeps its port whatever others are added or retired, so this comes before retiring.
void AddMetricsPorts(const Layout& layout, std::vector<Daemon>& daemons) {
  std::map<std::string, std::uint64_t> next{{"manager", 0}, {"agent", 1},  {"nbd", 2},
                                            {"libvirt", 3}, {"store", 10}, {"chunk", 100}};
  constexpr std::uint64_t kFirstAddedDevice = 200;
  for (Daemon& daemon : daemons) {
    if (daemon.role == "etcd") continue;
    if (daemon.name == NumberedName(layout, "device", 0)) next["chunk"] = kFirstAddedDevice;
    const std::uint64_t offset = next.at(daemon.role)++;
    const std::uint64_t port = layout.metrics_port == 0 ? 0 : layout.metrics_port + offset;
    const std::string_view dashes = daemon.role == "nbd" ? "" : "--";
    daemon.arguments.push_back(
        fmt::format("{}metrics-listen={}:{}", dashes, layout.metrics_host, port));
    daemon.arguments.push_back(
        fmt::format("{}metrics-target-file={}", dashes, daemon.TargetPath()));
    if (!daemon.HasArgument("--name")) {
      daemon.arguments.push_back(fmt::format("{}name={}", dashes, daemon.name));
    }
  }
}

Json EncodeNode(const NodeSettings& node) {
  return Json::Object({{"host", node.host},
                       {"rack", node.rack},
                       {"address", node.address},
                       {"etcd", node.etcd},
                       {"manager_port", node.manager_port}});
}

std::string Text(const Json& json) { return json.AsString().value_or(""); }

void DecodeAdditions(const Json& json, Layout& layout) {
  for (const Json& device : json["devices"].Elements()) {
    layout.devices.push_back({Text(device["path"]), device["size"].AsUnsigned().value_or(0),
                              device["threads"].AsUnsigned().value_or(1)});
  }
  for (const Json& name : json["retired"].Elements()) layout.retired.push_back(Text(name));
  for (const Json& uid : json["allowed_uids"].Elements()) {
    layout.allowed_uids.push_back(uid.AsUnsigned().value_or(0));
  }
  layout.libvirt = Text(json["libvirt"]);
  layout.metrics_host = json["metrics_host"].AsString().value_or(layout.metrics_host);
  layout.metrics_port = json["metrics_port"].AsUnsigned().value_or(0);
  if (const Json node = json["node"]; node["host"].AsString()) {
    layout.node = {Text(node["host"]), Text(node["rack"]), Text(node["address"]),
                   Text(node["etcd"]), node["manager_port"].AsUnsigned().value_or(0)};
  }
}

}  // namespace

std::string EncodeLayout(const Layout& layout) {
  Json devices = Json::Array();
  for (const AddedDevice& device : layout.devices) {
    devices.Push(Json::Object(
        {{"path", device.path}, {"size", device.create_bytes}, {"threads", device.threads}}));
  }
  return Json::Object({{"format", kFormat},
                       {"version", kVersion},
                       {"chunk_servers", layout.chunk_servers},
                       {"first_chunk_servers", layout.first_chunk_servers},
                       {"device_size", layout.device_bytes},
                       {"chunk_threads", layout.chunk_threads},
                       {"chunk_cpus", FormatCpus(layout.chunk_cpus)},
                       {"chunk_poll_ns", layout.chunk_poll.count()},
                       {"chunk_memory", layout.chunk_memory_bytes},
                       {"prefill", layout.prefill},
                       {"store_size", layout.store_bytes},
                       {"store_paths", layout.store_paths},
                       {"devices", devices},
                       {"retired", layout.retired},
                       {"allowed_uids", layout.allowed_uids},
                       {"libvirt", layout.libvirt},
                       {"metrics_host", layout.metrics_host},
                       {"metrics_port", layout.metrics_port},
                       {"node", layout.node ? EncodeNode(*layout.node) : Json()}})
             .Dump() +
         "\n";
}

Result<Layout> DecodeLayout(std::string_view text) {
  const Error damaged(
      ErrorCode::kCorrupt,
      "it is damaged; restore it, or remove it and run 'ark up' with the cluster's options");
  const auto parsed = Json::Parse(text);
  if (!parsed || (*parsed)["format"].AsString() != kFormat) return damaged;
  const Json& json = *parsed;
  const auto number = [&json](std::string_view key) { return json[key].AsUnsigned().value_or(0); };
  if (number("version") != kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("it has version {}, and this ark reads version {}; use a newer ark",
                             number("version"), kVersion));
  }
  Layout layout{.chunk_servers = number("chunk_servers"),
                .first_chunk_servers = number("first_chunk_servers"),
                .device_bytes = number("device_size"),
                .chunk_threads = number("chunk_threads"),
                .chunk_poll = Duration(number("chunk_poll_ns")),
                .chunk_memory_bytes = number("chunk_memory"),
                .prefill = json["prefill"].IsTrue(),
                .store_bytes = number("store_size")};
  for (const Json& path : json["store_paths"].Elements()) {
    layout.store_paths.push_back(Text(path));
    if (layout.store_paths.back().empty()) return damaged;
  }
  for (const std::uint64_t count :
       {layout.chunk_servers, layout.first_chunk_servers, layout.chunk_threads}) {
    if (count > kLocalDaemonsOfRoleMax) return damaged;
  }
  if (layout.chunk_threads == 0 || !json["chunk_servers"].AsUnsigned()) return damaged;
  if (const std::string text = Text(json["chunk_cpus"]); !text.empty()) {
    auto cpus = ParseCpus(text);
    if (!cpus) return damaged;
    layout.chunk_cpus = std::move(*cpus);
  }
  DecodeAdditions(json, layout);
  if (layout.metrics_port > kMetricsPortMax) return damaged;
  return layout;
}

std::string HostOf(const Layout& layout) { return layout.node ? layout.node->host : "localhost"; }

std::string LayoutPath(const std::string& ark_dir) { return ark_dir + "/local.json"; }

Result<std::optional<Layout>> LoadLayout(const std::string& ark_dir) {
  const std::string path = LayoutPath(ark_dir);
  const std::ifstream file(path);
  if (!file) {
    if (errno == ENOENT) return std::optional<Layout>();
    return Error::FromErrno(errno, "cannot read " + path);
  }
  std::ostringstream text;
  text << file.rdbuf();
  auto layout = DecodeLayout(text.str());
  if (!layout) return layout.error().While("cannot use " + path);
  return std::optional(std::move(*layout));
}

Status SaveLayout(const std::string& ark_dir, const Layout& layout) {
  ARK_ASSIGN(const auto file, PendingFile::Create(LayoutPath(ark_dir), /*replace=*/true));
  const std::string text = EncodeLayout(layout);
  ARK_TRY(WriteFully(file->fd(), 0, std::as_bytes(std::span(text)), file->path()));
  return file->Publish();
}

std::vector<Daemon> DaemonsOf(const std::string& ark_dir, const Layout& layout) {
  std::vector<Daemon> daemons;
  std::size_t threads = 0;
  if (!layout.node) {
    daemons = {Etcd(ark_dir), Manager(ark_dir, layout)};
    for (std::size_t index = 0; index < layout.chunk_servers; ++index) {
      const std::string name = NumberedName(layout, "chunk", index);
      daemons.push_back(ChunkServer(
          ark_dir, layout, name,
          {fmt::format("{}/{}.img", ark_dir, name), layout.device_bytes, layout.chunk_threads},
          threads));
    }
  } else if (!layout.node->etcd.empty()) {
    daemons.push_back(NodeManager(ark_dir, *layout.node));
  }
  for (std::size_t index = 0; index < layout.devices.size(); ++index) {
    daemons.push_back(ChunkServer(ark_dir, layout, NumberedName(layout, "device", index),
                                  layout.devices[index], threads));
  }
  for (std::size_t index = 0; index < layout.store_paths.size(); ++index) {
    daemons.push_back(Store(ark_dir, layout, index));
  }
  daemons.push_back(Agent(ark_dir, layout));
  for (const std::uint64_t uid : layout.allowed_uids) {
    daemons.back().arguments.push_back(fmt::format("--allow-uid={}", uid));
  }
  daemons.push_back(Gateway(ark_dir, layout));
  if (!layout.libvirt.empty()) daemons.push_back(Listener(ark_dir, layout));
  AddMetricsPorts(layout, daemons);
  std::erase_if(daemons, [&](const Daemon& daemon) {
    return std::ranges::count(layout.retired, daemon.name) > 0;
  });
  return daemons;
}

}  // namespace ark
