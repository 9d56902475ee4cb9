#include "cli/local/layout.h"

#include <fmt/core.h>

#include <cerrno>
#include <fstream>
#include <sstream>

#include "base/text/json.h"
#include "restore/file_io.h"

namespace ark {
namespace {

constexpr std::string_view kFormat = "ark-local-cluster";
constexpr std::uint64_t kVersion = 1;
constexpr const char* kAnyLoopbackPort = "127.0.0.1:0";

// etcd has no access control here, so it listens on sockets in run/, which only the cluster's owner
// can reach; nor can their addresses be taken while it is away. It wants a port even in these
// names.
Daemon Etcd(const std::string& ark_dir) {
  const std::string path = ark_dir + "/etcd";
  return {ark_dir,
          "etcd",
          "etcd",
          path,
          "etcd",
          {"--name=ark", "--data-dir=" + path, "--listen-client-urls=unix://etcd.sock:0",
           "--advertise-client-urls=unix://etcd.sock:0", "--listen-peer-urls=unix://peer.sock:0",
           "--initial-advertise-peer-urls=unix://peer.sock:0",
           "--initial-cluster=ark=unix://peer.sock:0", "--enable-grpc-gateway=false",
           // A lone member waits out one election before it serves.
           "--heartbeat-interval=50", "--election-timeout=250", "--auto-compaction-mode=revision",
           "--auto-compaction-retention=10000", "--logger=zap", "--log-level=warn"}};
}

Daemon Manager(const std::string& ark_dir, const Layout& layout) {
  return {ark_dir,
          "manager",
          "manager",
          ark_dir + "/manager",
          "ark-manager",
          {"--name", "manager", "--etcd", "unix:etcd.sock:0", "--listen", kAnyLoopbackPort,
           "--write-config", ark_dir, "--default-pool", std::to_string(layout.first_chunk_servers),
           "--expect-stores", std::to_string(layout.store_paths.size())}};
}

Daemon ChunkServer(const std::string& ark_dir, const Layout& layout, std::uint64_t number) {
  const std::string name = fmt::format("chunk-{}", number);
  const std::string path = fmt::format("{}/{}.img", ark_dir, name);
  Daemon daemon{ark_dir,
                name,
                "chunk",
                path,
                "ark-chunk",
                {"--name", name, "--device", path, "--create", std::to_string(layout.device_bytes),
                 "--threads", std::to_string(layout.chunk_threads), "--dir", ark_dir, "--host",
                 "localhost", "--listen", kAnyLoopbackPort}};
  if (layout.prefill) daemon.arguments.emplace_back("--prefill");
  return daemon;
}

Daemon Store(const std::string& ark_dir, const Layout& layout, std::size_t index) {
  const std::string name = fmt::format("store-{}", index + 1);
  const std::string& given = layout.store_paths[index];
  const std::string path = given.starts_with('/') ? given : ark_dir + "/" + given;
  Daemon daemon{ark_dir,
                name,
                "store",
                path,
                "ark-store",
                {"--name", name, "--data", path, "--dir", ark_dir, "--listen", kAnyLoopbackPort,
                 "--data-listen", kAnyLoopbackPort}};
  if (layout.store_bytes != 0) {
    daemon.arguments.push_back(fmt::format("--store-size={}", layout.store_bytes));
  }
  return daemon;
}

Daemon Agent(const std::string& ark_dir) {
  const std::string path = ark_dir + "/agent";
  return {ark_dir, "agent",     "agent",
          path,    "ark-agent", {"--name", "agent", "--data", path, "--dir", ark_dir}};
}

}  // namespace

std::string EncodeLayout(const Layout& layout) {
  return Json::Object({{"format", kFormat},
                       {"version", kVersion},
                       {"chunk_servers", layout.chunk_servers},
                       {"first_chunk_servers", layout.first_chunk_servers},
                       {"device_size", layout.device_bytes},
                       {"chunk_threads", layout.chunk_threads},
                       {"prefill", layout.prefill},
                       {"store_size", layout.store_bytes},
                       {"store_paths", layout.store_paths}})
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
                .prefill = json["prefill"].IsTrue(),
                .store_bytes = number("store_size")};
  for (const Json& path : json["store_paths"].Elements()) {
    layout.store_paths.push_back(path.AsString().value_or(""));
    if (layout.store_paths.back().empty()) return damaged;
  }
  for (const std::uint64_t count :
       {layout.chunk_servers, layout.first_chunk_servers, layout.chunk_threads}) {
    if (count == 0 || count > kLocalDaemonsOfRoleMax) return damaged;
  }
  return layout;
}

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
  std::vector<Daemon> daemons{Etcd(ark_dir), Manager(ark_dir, layout)};
  for (std::uint64_t number = 1; number <= layout.chunk_servers; ++number) {
    daemons.push_back(ChunkServer(ark_dir, layout, number));
  }
  for (std::size_t index = 0; index < layout.store_paths.size(); ++index) {
    daemons.push_back(Store(ark_dir, layout, index));
  }
  daemons.push_back(Agent(ark_dir));
  return daemons;
}

}  // namespace ark
