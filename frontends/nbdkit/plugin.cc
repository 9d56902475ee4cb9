// The NBD gateway: an nbdkit plugin that serves ark/VOLUME and ark/VOLUME@WHEN; see docs/nbd.md.
// It takes whole sectors only, and so runs under nbdkit's blocksize filter.

#define NBDKIT_API_VERSION 2
#define THREAD_MODEL NBDKIT_THREAD_MODEL_PARALLEL

#include <nbdkit-plugin.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <vector>

#include "base/text/names.h"
#include "frontends/nbdkit/writers.h"

namespace ark::gateway {
namespace {

constexpr std::string_view kPrefix = "ark/";
// As in the QEMU driver: copies stay small next to the history's ring.
constexpr std::uint32_t kTransferBytesMax = 4 << 20;

struct Gateway {
  std::string ark_dir;
  std::string socket;
  std::vector<std::int64_t> allowed_users{0, geteuid()};
  Writers writers;
};

// Never destroyed: nbdkit's threads may outlive main().
Gateway& TheGateway() {
  static auto& gateway = *new Gateway();
  return gateway;
}

struct Connection {
  std::string name;
  bool is_point = false;
  std::shared_ptr<Disk> own;
  std::mutex mutex;
  std::shared_ptr<Disk> writer;  // From its first write on.
};

Connection& ConnectionOf(void* handle) { return *static_cast<Connection*>(handle); }

// NBD carries only an error's number, so the reason goes to the log.
int Answer(std::string_view name, const Outcome& outcome) {
  if (outcome) return 0;
  nbdkit_error("%s: %s", std::string(name).c_str(), outcome.message.c_str());
  const bool refused = outcome.error == EBUSY || outcome.error == ESTALE;
  nbdkit_set_error(outcome.error == ENOSPC ? ENOSPC : (refused ? EPERM : EIO));
  return -1;
}

int Configure(const char* key, const char* value) {
  const std::string_view name = key;
  if (name == "dir") {
    TheGateway().ark_dir = value;
  } else if (name == "socket") {
    TheGateway().socket = value;
  } else if (name == "allow-uid") {
    return nbdkit_parse_int64_t(key, value, &TheGateway().allowed_users.emplace_back());
  } else {
    nbdkit_error("unknown parameter '%s'; there are dir, socket and allow-uid", key);
    return -1;
  }
  return 0;
}

int CheckConfiguration() {
  if (TheGateway().ark_dir.starts_with('/')) return 0;
  nbdkit_error("give dir=FOLDER, the absolute path of the cluster's folder");
  return -1;
}

// The socket listens by now. Like the agent's, it admits by the peer's uid and not by its mode.
int BecomeDaemon() {
  const std::string& socket = TheGateway().socket;
  if (socket.empty()) return 0;
  // nbdkit 1.32 ends with its parent even without --exit-with-parent, and `ark up` soon returns.
  prctl(PR_SET_PDEATHSIG, 0);
  if (chmod(socket.c_str(), 0666) == 0) return 0;
  nbdkit_error("cannot change the mode of %s: %m", socket.c_str());
  return -1;
}

int Admit(int /*readonly*/) {
  if (TheGateway().socket.empty()) return 0;
  const std::int64_t user = nbdkit_peer_uid();
  if (std::ranges::count(TheGateway().allowed_users, user) > 0) return 0;
  nbdkit_error("user %ld may not use this gateway; see 'ark libvirt setup --user'", user);
  return -1;
}

int ListExports(int /*readonly*/, int /*is_tls*/, nbdkit_exports* exports) {
  const ark_client_options options{.struct_size = sizeof options,
                                   .directory = TheGateway().ark_dir.c_str()};
  ark_client* client = nullptr;
  if (ark_client_create(&options, &client) < 0) return -1;
  const std::unique_ptr<ark_client, decltype(&ark_client_destroy)> owner(client,
                                                                         ark_client_destroy);
  std::vector<ark_entry> entries;
  std::size_t count = 0;
  do {
    entries.resize(count);
    const int result = ark_list_volumes(client, entries.data(), &count, nullptr, nullptr);
    if (result < 0) return Answer("listing", {-result, ark_last_error(client)});
  } while (count > entries.size());
  entries.resize(count);
  for (const ark_entry& entry : entries) {
    const std::string name = std::string(kPrefix) + &entry.name[0];
    if (nbdkit_add_export(exports, name.c_str(), nullptr) < 0) return -1;
  }
  return 0;
}

void* Open(int /*readonly*/) {
  auto connection = std::make_unique<Connection>();
  const char* given = nbdkit_export_name();
  const std::string_view name = given == nullptr ? "" : given;
  Outcome outcome{ENOENT, "an export's name is ark/VOLUME or ark/VOLUME@WHEN"};
  if (name.starts_with(kPrefix)) {
    connection->name = name.substr(kPrefix.size());
    connection->is_point = name.find('@') != std::string_view::npos;
    outcome = Disk::Open(TheGateway().ark_dir, connection->name, connection->own);
  }
  return Answer(name, outcome) == 0 ? connection.release() : nullptr;
}

void Close(void* handle) {
  const std::unique_ptr<Connection> connection(&ConnectionOf(handle));
  if (connection->writer) TheGateway().writers.Leave(connection->writer);
}

std::int64_t Size(void* handle) {
  return static_cast<std::int64_t>(ConnectionOf(handle).own->size());
}

int CanWrite(void* handle) { return ConnectionOf(handle).is_point ? 0 : 1; }

// Each connection resolves WHEN for itself, so they agree only if it means the same at any time.
int CanMultiConnect(void* handle) {
  const std::string& name = ConnectionOf(handle).name;
  const WallTime now = SystemClock().WallNow();
  const auto today = ParsePoint(name, {.now = now});
  const auto later = ParsePoint(name, {.now = now + std::chrono::days(2)});
  return today && later && *today == *later && today->kind != PointName::Kind::kLatest ? 1 : 0;
}

int Look(void* handle, const Disk::Request& request) {
  Connection& connection = ConnectionOf(handle);
  std::unique_lock lock(connection.mutex);
  // The writer's reads are the faster ones.
  Disk& disk = connection.writer ? *connection.writer : *connection.own;
  lock.unlock();
  return Answer(connection.name, disk.Run(request));
}

int Change(void* handle, const Disk::Request& request) {
  Connection& connection = ConnectionOf(handle);
  Writers& writers = TheGateway().writers;
  if (const std::lock_guard lock(connection.mutex); !connection.writer) {
    const Outcome joined = writers.Join(connection.own, connection.writer);
    if (!joined) return Answer(connection.name, joined);
  }
  const Outcome outcome = connection.writer->Run(request);
  if (outcome.error == ESTALE) writers.Retire(connection.writer);
  return Answer(connection.name, outcome);
}

int Read(void* handle, void* into, std::uint32_t count, std::uint64_t offset,
         std::uint32_t /*flags*/) {
  const iovec piece{into, count};
  return Look(handle, [&](ark_volume* volume, ark_callback* done, void* context) {
    ark_readv(volume, offset, &piece, 1, done, context);
  });
}

int Write(void* handle, const void* data, std::uint32_t count, std::uint64_t offset,
          std::uint32_t /*flags*/) {
  for (std::uint32_t at = 0; at < count; at += kTransferBytesMax) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): iovec has no constant form.
    const iovec piece{const_cast<char*>(static_cast<const char*>(data)) + at,
                      std::min(count - at, kTransferBytesMax)};
    const int result = Change(handle, [&](ark_volume* volume, ark_callback* done, void* context) {
      ark_writev(volume, offset + at, &piece, 1, done, context);
    });
    if (result < 0) return result;
  }
  return 0;
}

int Zero(void* handle, std::uint32_t count, std::uint64_t offset, std::uint32_t /*flags*/) {
  return Change(handle, [&](ark_volume* volume, ark_callback* done, void* context) {
    ark_zero(volume, offset, count, done, context);
  });
}

int Extents(void* handle, std::uint32_t count, std::uint64_t offset, std::uint32_t flags,
            nbdkit_extents* extents) {
  std::array<ark_extent, 1024> found{};
  std::size_t filled = (flags & NBDKIT_FLAG_REQ_ONE) != 0 ? 1 : found.size();
  int result = Look(handle, [&](ark_volume* volume, ark_callback* done, void* context) {
    ark_block_status(volume, offset, count, found.data(), &filled, done, context);
  });
  for (std::size_t i = 0; i < filled && result == 0; ++i) {
    const ark_extent& extent = found.at(i);
    const bool is_hole = (extent.flags & ARK_EXTENT_HOLE) != 0;
    result = nbdkit_add_extent(extents, extent.offset, extent.length,
                               is_hole ? NBDKIT_EXTENT_HOLE | NBDKIT_EXTENT_ZERO : 0);
  }
  return result;
}

// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): nbdkit fills in its head.
nbdkit_plugin plugin{
    .name = "ark",
    .longname = "Ark volumes and their history",
    .version = ARK_VERSION,
    .load = [] { ark_set_logger([](int, const char* message) { nbdkit_error("%s", message); }); },
    .config = Configure,
    .config_complete = CheckConfiguration,
    .config_help =
        "dir=FOLDER     The cluster's folder\n"
        "socket=PATH    Be the cluster's daemon on this socket, and admit by uid\n"
        "allow-uid=UID  Admit this user too",
    .open = Open,
    .close = Close,
    .get_size = Size,
    .can_write = CanWrite,
    // A change is durable on every replica when it completes.
    .can_fua = [](void*) { return NBDKIT_FUA_NATIVE; },
    .pread = Read,
    .pwrite = Write,
    .flush = [](void*, std::uint32_t) { return 0; },
    .trim = Zero,
    .zero = Zero,
    .can_multi_conn = CanMultiConnect,
    .extents = Extents,
    .can_fast_zero = [](void*) { return 1; },
    .preconnect = Admit,
    .after_fork = BecomeDaemon,
    .list_exports = ListExports,
};

}  // namespace
}  // namespace ark::gateway

NBDKIT_REGISTER_PLUGIN(ark::gateway::plugin)
