// The NBD gateway: an nbdkit plugin that serves ark/VOLUME and ark/VOLUME@WHEN; see docs/nbd.md.
// It takes whole sectors only, and so runs under nbdkit's blocksize filter.

#define NBDKIT_API_VERSION 2
#define THREAD_MODEL NBDKIT_THREAD_MODEL_PARALLEL

#include <nbdkit-plugin.h>
#include <semaphore.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <vector>

#include "base/metrics/metrics.h"
#include "base/text/names.h"
#include "frontends/nbdkit/writers.h"

namespace ark::gateway {
namespace {

constexpr std::string_view kPrefix = "ark/";
// As in the QEMU driver: copies stay small next to the history's ring.
constexpr std::uint32_t kTransferBytesMax = 4 << 20;
// Volumes share this many clients: enough to use several cores, and few enough that a volume costs
// no connection to a chunk server.
constexpr std::size_t kHubs = 4;
// With no more descriptors than this there is one, which leaves room for 200 volumes.
constexpr rlim_t kFewDescriptors = 1024;

struct Gateway {
  std::string ark_dir;
  std::string socket;
  std::string name = "nbd";
  MetricsOptions metrics;
  std::vector<std::int64_t> allowed_users{0, geteuid()};
  std::optional<Writers> writers;
  std::vector<std::shared_ptr<Hub>> hubs;
  sem_t signalled{};
  std::atomic<bool> stopping = false;
};

// Never destroyed: nbdkit's threads may outlive main().
Gateway& TheGateway() {
  static auto& gateway = *new Gateway();
  return gateway;
}

struct Connection {
  std::string name;
  bool is_point = false;
  NbdClient client;
  std::shared_ptr<Disk> own;
  std::mutex mutex;
  std::optional<Writers::Seat> seat;  // From its first write on.
};

Connection& ConnectionOf(void* handle) { return *static_cast<Connection*>(handle); }

// NBD carries only an error's number, so the reason goes to the log.
int Answer(std::string_view name, const Status& outcome) {
  if (outcome) return 0;
  // A client repeats a request whose connection breaks, but not one that has failed.
  TheGateway().stopping.wait(true);
  nbdkit_error("%s: %s", std::string(name).c_str(), outcome.error().message().c_str());
  const bool refused = outcome.Is(ErrorCode::kBusy) || outcome.Is(ErrorCode::kFenced);
  nbdkit_set_error(outcome.Is(ErrorCode::kNoSpace) ? ENOSPC : (refused ? EPERM : EIO));
  return -1;
}

int Configure(const char* key, const char* value) {
  const std::string_view name = key;
  if (name == "dir") {
    TheGateway().ark_dir = value;
  } else if (name == "socket") {
    TheGateway().socket = value;
  } else if (name == "name") {
    TheGateway().name = value;
  } else if (name == "metrics-listen") {
    TheGateway().metrics.listen = value;
  } else if (name == "metrics-target-file") {
    TheGateway().metrics.target_file = value;
  } else if (name == "allow-uid") {
    return nbdkit_parse_int64_t(key, value, &TheGateway().allowed_users.emplace_back());
  } else {
    nbdkit_error(
        "unknown parameter '%s'; there are dir, socket, allow-uid, metrics-listen, "
        "metrics-target-file and name",
        key);
    return -1;
  }
  return 0;
}

int CheckConfiguration() {
  if (TheGateway().ark_dir.starts_with('/')) return 0;
  nbdkit_error("give dir=FOLDER, the absolute path of the cluster's folder");
  return -1;
}

// nbdkit's own way to end waits for idle clients to leave, and closes the connections of busy ones
// as if they had left, which would drop their claims.
void TakeOverSignals() {
  Gateway& gateway = TheGateway();
  sem_init(&gateway.signalled, 0, 0);
  struct sigaction action{};
  action.sa_flags = SA_RESTART;
  action.sa_handler = [](int) { sem_post(&TheGateway().signalled); };
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM}) sigaction(number, &action, nullptr);
  std::thread([&gateway] {
    while (sem_wait(&gateway.signalled) != 0) continue;
    gateway.stopping = true;
    gateway.writers->Stop();
    std::_Exit(EXIT_SUCCESS);
  }).detach();
}

// The socket listens by now. Like the agent's, it admits by the peer's uid and not by its mode.
int BecomeDaemon() {
  Gateway& gateway = TheGateway();
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  gateway.writers.emplace(gateway.ark_dir);
  gateway.hubs.resize(files.rlim_cur > kFewDescriptors ? kHubs : 1);
  for (std::shared_ptr<Hub>& hub : gateway.hubs) {
    Result<std::shared_ptr<Hub>> created = Hub::Create(gateway.ark_dir);
    if (!created) return Answer("starting", created.error());
    hub = std::move(*created);
  }
  if (Answer("starting", ServeMetrics(gateway.metrics, "ark-nbd", gateway.name)) != 0) return -1;
  TakeOverSignals();
  const std::string& socket = gateway.socket;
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
  std::vector<ark_entry> entries;
  std::size_t count = 0;
  do {
    entries.resize(count);
    const Status listed =
        TheGateway().hubs[0]->Run([&](ark_client* client, ark_callback* done, void* context) {
          ark_list_volumes(client, entries.data(), &count, done, context);
        });
    if (!listed) return Answer("listing", listed);
  } while (count > entries.size());
  entries.resize(count);
  for (const ark_entry& entry : entries) {
    const std::string name = std::string(kPrefix) + &entry.name[0];
    if (nbdkit_add_export(exports, name.c_str(), nullptr) < 0) return -1;
  }
  return 0;
}

Status Connect(Connection& connection, std::string_view name) {
  if (!name.starts_with(kPrefix)) {
    return Error(ErrorCode::kNotFound, "an export's name is ark/VOLUME or ark/VOLUME@WHEN");
  }
  connection.name = name.substr(kPrefix.size());
  connection.is_point = name.find('@') != std::string_view::npos;
  connection.client = NbdClient::Of(static_cast<pid_t>(nbdkit_peer_pid()));
  const auto& hubs = TheGateway().hubs;
  std::shared_ptr<Hub> hub = hubs[std::hash<std::string_view>()(name) % hubs.size()];
  // A point has no connections to share, and its reads should not delay a guest's.
  if (connection.is_point) {
    ARK_ASSIGN(hub, Hub::Create(TheGateway().ark_dir));
  }
  ARK_ASSIGN(connection.own, Disk::Open(std::move(hub), connection.name));
  return {};
}

void* Open(int /*readonly*/) {
  auto connection = std::make_unique<Connection>();
  const char* given = nbdkit_export_name();
  const std::string_view name = given == nullptr ? "" : given;
  return Answer(name, Connect(*connection, name)) == 0 ? connection.release() : nullptr;
}

void Close(void* handle) {
  const std::unique_ptr<Connection> connection(&ConnectionOf(handle));
  if (connection->seat) TheGateway().writers->Leave(*connection->seat);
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
  Disk& disk = connection.seat ? *connection.seat->disk : *connection.own;
  lock.unlock();
  return Answer(connection.name, disk.Run(request));
}

int Change(void* handle, const Disk::Request& request) {
  Connection& connection = ConnectionOf(handle);
  Writers& writers = *TheGateway().writers;
  if (const std::lock_guard lock(connection.mutex); !connection.seat) {
    Result<Writers::Seat> seat = writers.Join(connection.own, connection.name, connection.client);
    if (!seat) return Answer(connection.name, seat.error());
    connection.seat = std::move(*seat);
  }
  const Status outcome = connection.seat->disk->Run(request);
  if (outcome.Is(ErrorCode::kFenced)) writers.Retire(*connection.seat);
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
        "allow-uid=UID  Admit this user too\n"
        "metrics-listen=HOST:PORT  Serve Prometheus metrics here\n"
        "metrics-target-file=FILE  Write that address here, for file_sd_configs\n"
        "name=NAME                 And this as the target's instance",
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
