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
#include <ctime>
#include <optional>
#include <vector>

#include "base/metrics/metrics.h"
#include "base/metrics/tls_port.h"
#include "base/text/names.h"
#include "frontends/nbdkit/door.h"
#include "frontends/nbdkit/writers.h"
#include "proto/agent/preview.h"
#include "proto/credential_path.h"

namespace ark::gateway {
namespace {

constexpr std::string_view kPrefix = "ark/";
// As in the QEMU driver: copies stay small next to the history's ring. Clients are told that it is
// their limit too, and those that need a grant are held to it.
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
  std::vector<std::int64_t> allowed_users;
  std::optional<Door> door;
  std::optional<Writers> writers;
  std::vector<std::shared_ptr<Hub>> hubs;
  sem_t signalled{};
  std::atomic<bool> stopping = false;
  std::atomic<std::time_t> last_refusal = 0;
};

// Never destroyed: nbdkit's threads may outlive main().
Gateway& TheGateway() {
  static auto& gateway = *new Gateway();
  return gateway;
}

// nbdkit tells a plugin nothing when a handshake is broken off. But each connection has a thread of
// its own, which ends with it and runs all of its callbacks except the requests.
std::shared_ptr<Door::Pass>& ThisThreadsPass() {
  thread_local std::shared_ptr<Door::Pass> pass;
  return pass;
}

struct Connection {
  std::string name;
  bool is_point = false;
  bool is_fixed = false;
  bool writable = false;
  std::uint64_t size = 0;
  NbdClient client;
  std::shared_ptr<Door::Pass> pass;
  std::mutex mutex;
  std::shared_ptr<Disk> own;          // From when it has been granted.
  std::optional<Writers::Seat> seat;  // From its first write on.
};

Connection& ConnectionOf(void* handle) { return *static_cast<Connection*>(handle); }

// NBD carries only an error's number, so the reason goes to the log.
int Answer(std::string_view name, const Status& outcome) {
  if (outcome) return 0;
  // A client repeats a request whose connection breaks, but not one that has failed.
  TheGateway().stopping.wait(true);
  nbdkit_error("%s: %s", std::string(name).c_str(), outcome.error().message().c_str());
  const bool refused = outcome.Is(ErrorCode::kBusy) || outcome.Is(ErrorCode::kFenced) ||
                       outcome.Is(ErrorCode::kDenied);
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

// The socket listens by now. Like the agent's, it admits by the peer's identity and not by its
// mode.
int BecomeDaemon() {
  Gateway& gateway = TheGateway();
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  gateway.writers.emplace(gateway.ark_dir);
  gateway.door.emplace(gateway.ark_dir, gateway.allowed_users);
  gateway.hubs.resize(files.rlim_cur > kFewDescriptors ? kHubs : 1);
  for (std::shared_ptr<Hub>& hub : gateway.hubs) {
    Result<std::shared_ptr<Hub>> created = Hub::Create(gateway.ark_dir);
    if (!created) return Answer("starting", created.error());
    hub = std::move(*created);
  }
  SetMetricsCredential(CredentialPath(gateway.ark_dir, "hypervisor"));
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
  Gateway& gateway = TheGateway();
  // Whoever runs nbdkit by hand decides who reaches it.
  const bool open = gateway.socket.empty();
  const std::int64_t user = open ? 0 : nbdkit_peer_uid();
  const std::int64_t pid = open ? 0 : nbdkit_peer_pid();
  if (user < 0 || pid < 0) return -1;
  auto pass = gateway.door->Admit(static_cast<uid_t>(user), static_cast<pid_t>(pid));
  if (pass) {
    ThisThreadsPass() = std::move(*pass);
    return 0;
  }
  // Anybody can connect, and must not fill the disk by that.
  const std::time_t now = std::time(nullptr);
  if (gateway.last_refusal.exchange(now) != now) nbdkit_error("%s", pass.error().message().c_str());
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
    if (!ThisThreadsPass()->MayList(&entry.name[0])) continue;
    const std::string name = std::string(kPrefix) + &entry.name[0];
    if (nbdkit_add_export(exports, name.c_str(), nullptr) < 0) return -1;
  }
  return 0;
}

Status OpenOwn(Connection& connection) {
  const auto& hubs = TheGateway().hubs;
  std::shared_ptr<Hub> hub = hubs[std::hash<std::string>()(connection.name) % hubs.size()];
  // A point has no connections to share, and its reads should not delay a guest's.
  if (connection.is_point) {
    ARK_ASSIGN(hub, Hub::Create(TheGateway().ark_dir));
  }
  ARK_ASSIGN(connection.own, Disk::Open(std::move(hub), connection.name));
  return {};
}

Status Connect(Connection& connection, std::string_view name) {
  if (!name.starts_with(kPrefix)) {
    return Error(ErrorCode::kNotFound, "an export's name is ark/VOLUME or ark/VOLUME@WHEN");
  }
  name.remove_prefix(kPrefix.size());
  ARK_ASSIGN(const PointName point, ParsePoint(name, TimeContext::Current()));
  // What is opened must be the instant that is checked.
  connection.name = FormatPoint(point);
  connection.is_point = point.kind != PointName::Kind::kLive;
  connection.is_fixed = IsFixedName(name);
  connection.client = NbdClient::Of(static_cast<pid_t>(nbdkit_peer_pid()));
  connection.pass = ThisThreadsPass();
  ARK_ASSIGN(connection.writable, connection.pass->Open(point));
  ARK_TRY(OpenOwn(connection));
  connection.size = connection.own->size();
  // The name may be another volume's by the time that it is granted.
  if (connection.pass->awaits_grant()) connection.own.reset();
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

std::int64_t Size(void* handle) { return static_cast<std::int64_t>(ConnectionOf(handle).size); }

int CanWrite(void* handle) { return ConnectionOf(handle).writable ? 1 : 0; }

// Each connection resolves WHEN for itself, so they agree only if it means the same at any time.
int CanMultiConnect(void* handle) { return ConnectionOf(handle).is_fixed ? 1 : 0; }

// Returns with the connection's mutex held, and its own disk open.
Result<std::unique_lock<std::mutex>> Enter(Connection& connection, bool changes) {
  ARK_TRY(connection.pass->Check(changes));
  std::unique_lock lock(connection.mutex);
  if (!connection.own) ARK_TRY(OpenOwn(connection));
  return lock;
}

// nbdkit keeps a buffer of each thread's largest request for as long as the connection lasts.
bool CheckLength(void* handle, std::uint32_t count) {
  const Door::Pass& pass = *ConnectionOf(handle).pass;
  if (count <= kTransferBytesMax || pass.trusted()) return true;
  pass.HangUp("has asked for more than 4 MiB at once");
  nbdkit_set_error(EINVAL);
  return false;
}

int Look(void* handle, const Disk::Request& request) {
  Connection& connection = ConnectionOf(handle);
  auto lock = Enter(connection, false);
  if (!lock) return Answer(connection.name, lock.error());
  // The writer's reads are the faster ones.
  Disk& disk = connection.seat ? *connection.seat->disk : *connection.own;
  lock->unlock();
  return Answer(connection.name, disk.Run(request));
}

int Change(void* handle, const Disk::Request& request) {
  Connection& connection = ConnectionOf(handle);
  Writers& writers = *TheGateway().writers;
  auto lock = Enter(connection, true);
  if (!lock) return Answer(connection.name, lock.error());
  if (!connection.seat) {
    Result<Writers::Seat> seat = writers.Join(connection.own, connection.name, connection.client);
    if (!seat) return Answer(connection.name, seat.error());
    connection.seat = std::move(*seat);
  }
  lock->unlock();
  const Status outcome = connection.seat->disk->Run(request);
  if (outcome.Is(ErrorCode::kFenced)) writers.Retire(*connection.seat);
  return Answer(connection.name, outcome);
}

int Read(void* handle, void* into, std::uint32_t count, std::uint64_t offset,
         std::uint32_t /*flags*/) {
  if (!CheckLength(handle, count)) return -1;
  if (ConnectionOf(handle).pass->TakeFirstEarlyRead() && IsGeometryProbe({offset, count})) {
    nbdkit_set_error(EPERM);
    return -1;
  }
  const iovec piece{into, count};
  return Look(handle, [&](ark_volume* volume, ark_callback* done, void* context) {
    ark_readv(volume, offset, &piece, 1, done, context);
  });
}

int Write(void* handle, const void* data, std::uint32_t count, std::uint64_t offset,
          std::uint32_t /*flags*/) {
  if (!CheckLength(handle, count)) return -1;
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
        "socket=PATH    Be the cluster's daemon on this socket, and admit by grant\n"
        "allow-uid=UID  libvirt runs its guests as this user\n"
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
