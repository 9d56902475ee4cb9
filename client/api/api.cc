// The functions of ark.h. Each request is a coroutine, which copies what it needs from the caller's
// memory before its first wait.

#include <ark/ark.h>
#include <syslog.h>

#include <algorithm>
#include <list>

#include "base/cpus.h"
#include "base/log.h"
#include "base/recycler.h"
#include "base/tcp.h"
#include "client/api/dispatcher.h"
#include "client/api/scatter.h"
#include "client/create_client.h"
#include "client/transmit/threaded_network.h"

static_assert(ARK_SECTOR_BYTES == ark::kSectorBytes && ARK_BLOCK_BYTES == ark::kBlockBytes);

// NOLINTBEGIN(readability-identifier-naming): ark.h names these.
struct ark_volume {
  ark_client& owner;
  std::unique_ptr<ark::Volume> volume;
  ark::WaitQueue idle;
  std::size_t requests = 0;
};

// Requests are destroyed before the volumes that they use, and those before their client.
struct ark_client {
  std::unique_ptr<ark::EpollReactor> reactor;
  std::unique_ptr<ark::Client> client;
  ark::RecyclerPool pool{};  // For the calls on the IO path.
  std::list<ark_volume> volumes;
  ark::Dispatcher dispatcher{*reactor};
};
// NOLINTEND(readability-identifier-naming)

namespace ark {
namespace {

// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): as global as the log sink.
ark_logger* user_logger = nullptr;

void LogToUser(LogLevel level, std::string_view message) {
  if (level < LogLevel::kWarning) return;
  user_logger(level == LogLevel::kWarning ? LOG_WARNING : LOG_ERR, std::string(message).c_str());
}

Error UnknownOption() {
  return {ErrorCode::kUnsupported,
          "an option is unknown to libark " ARK_VERSION "; leave it zero, or upgrade libark"};
}

// The caller may have been compiled against a shorter or a longer struct than ours.
template <typename Options>
Result<Options> LoadOptions(const Options* given) {
  Options options{};
  if (given == nullptr) return options;
  if (given->struct_size < sizeof(given->struct_size) || given->struct_size > kBlockBytes) {
    return Error(ErrorCode::kInvalid, "set the options' struct_size to the size of the struct");
  }
  const Bytes bytes(reinterpret_cast<const std::byte*>(given), given->struct_size);
  const std::size_t known = std::min(bytes.size(), sizeof(Options));
  if (!IsAllZero(bytes.subspan(known))) return UnknownOption();
  std::memcpy(&options, given, known);
  return options;
}

Result<std::unique_ptr<Network>> ChooseNetwork(Reactor& reactor,
                                               const ark_client_options& options) {
  const std::uint64_t threads = options.transmit_threads;
  if (threads > ARK_TRANSMIT_THREADS_MAX) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("{} transmission threads are too many; ask for at most {}", threads,
                             int{ARK_TRANSMIT_THREADS_MAX}));
  }
  std::vector<unsigned> cpus;
  if (options.transmit_cpus != nullptr) {
    ARK_ASSIGN(cpus, ParseCpus(options.transmit_cpus));
  }
  if (threads > 0) return StartThreadedNetwork(reactor, static_cast<unsigned>(threads), cpus);
  if (!cpus.empty()) {
    return Error(ErrorCode::kInvalid, "CPUs are given for transmission threads, but no threads");
  }
  return std::unique_ptr<Network>(std::make_unique<TcpNetwork>(reactor));
}

Result<ark_client*> NewClient(const ark_client_options* given) {
  ARK_ASSIGN(const ark_client_options options, LoadOptions(given));
  ARK_ASSIGN(std::unique_ptr<EpollReactor> reactor, EpollReactor::Create());
  ARK_ASSIGN(std::unique_ptr<Network> network, ChooseNetwork(*reactor, options));
  const std::string directory = options.directory == nullptr ? DefaultArkDir() : options.directory;
  std::unique_ptr<Client> client = CreateClient(*reactor, directory, std::move(network));
  return new ark_client{.reactor = std::move(reactor), .client = std::move(client)};
}

Result<std::string> LoadName(const char* name) {
  if (name == nullptr) return Error(ErrorCode::kInvalid, "the volume's name is NULL");
  return std::string(name);
}

Task<Status> Create(ark_client& client, const char* given_name, std::uint64_t size) {
  ARK_CO_ASSIGN(const std::string name, LoadName(given_name));
  co_return co_await client.client->CreateVolume(name, size);
}

Task<Status> Open(ark_client& client, const char* given_name, const ark_open_options* given,
                  ark_volume** opened) {
  *opened = nullptr;
  ARK_CO_ASSIGN(const std::string name, LoadName(given_name));
  ARK_CO_ASSIGN(const ark_open_options options, LoadOptions(given));
  if ((options.flags & ~std::uint64_t{ARK_OPEN_ACTIVATE | ARK_OPEN_BULK}) != 0) {
    co_return UnknownOption();
  }
  constexpr std::uint64_t kLimitMax = Duration(std::chrono::years(100)).count();
  const OpenOptions how{.activate = (options.flags & ARK_OPEN_ACTIVATE) != 0,
                        .bulk = (options.flags & ARK_OPEN_BULK) != 0,
                        .stall_limit = Duration(std::min(options.stall_limit_ns, kLimitMax))};
  ARK_CO_ASSIGN(std::unique_ptr<Volume> volume, co_await client.client->Open(name, how));
  *opened = &client.volumes.emplace_back(client, std::move(volume), WaitQueue(*client.reactor));
  co_return {};
}

Task<Status> FillEntries(Task<Result<std::vector<Listed>>> listing, std::span<ark_entry> into,
                         std::size_t* count) {
  ARK_CO_ASSIGN(const std::vector<Listed> listed, co_await listing);
  for (std::size_t i = 0; i < std::min(listed.size(), into.size()); ++i) {
    into[i] = {.unix_ns = listed[i].time.time_since_epoch().count()};
    listed[i].name.copy(&into[i].name[0], sizeof into[i].name - 1);
  }
  *count = listed.size();
  co_return {};
}

Task<Status> ListSnapshots(Client& client, const char* given_name, std::span<ark_entry> into,
                           std::size_t* count) {
  ARK_CO_ASSIGN(const std::string name, LoadName(given_name));
  co_return co_await FillEntries(client.ListSnapshots(name), into, count);
}

Task<Status> ChangeSnapshot(Client& client, decltype(&Client::CreateSnapshot) change,
                            const char* given_volume, const char* snapshot) {
  ARK_CO_ASSIGN(const std::string volume, LoadName(given_volume));
  if (snapshot == nullptr) co_return Error(ErrorCode::kInvalid, "the snapshot's name is NULL");
  const Task<Status> changing = (client.*change)(volume, snapshot);
  co_return co_await changing;
}

Task<Status> Close(ark_volume& handle) {
  while (handle.requests > 0) co_await handle.idle.Wait();
  const Status status = co_await handle.volume->Deactivate();
  // Whatever resumed us may belong to the volume, and must be off the stack first.
  co_await handle.owner.reactor->Yield();
  handle.owner.volumes.remove_if([&handle](const ark_volume& other) { return &other == &handle; });
  co_return status;
}

Task<Status> ActivateAs(Volume& volume, std::uint64_t tenure, std::uint64_t flags) {
  if ((flags & ~std::uint64_t{ARK_ACTIVATE_RESUME}) != 0) co_return UnknownOption();
  if (tenure == 0) co_return Error(ErrorCode::kInvalid, "a tenure cannot be zero");
  co_return co_await volume.Activate({.id = tenure, .resume = flags != 0});
}

Task<Status> Read(Volume& volume, std::uint64_t offset, std::span<const iovec> pieces) {
  ARK_CO_ASSIGN(const std::uint64_t bytes, TransferBytes(pieces));
  if (bytes == 0) co_return {};
  ScatterSink sink(offset, pieces);
  co_return co_await volume.Read({offset, bytes}, sink);
}

Task<Status> Finished(Status status) { co_return status; }

Task<Status> Write(Volume& volume, std::uint64_t offset, std::span<const iovec> pieces) {
  const Result<std::uint64_t> bytes = TransferBytes(pieces);
  if (!bytes) return Finished(bytes.error());
  if (*bytes == 0) return Finished({});
  return volume.Write(offset, Gather(pieces, *bytes));
}

Task<Status> BlockStatus(Volume& volume, ByteRange range, std::span<ark_extent> into,
                         std::size_t* count) {
  if (into.empty()) co_return Error(ErrorCode::kInvalid, "there is no room for an extent");
  ARK_CO_ASSIGN(const std::vector<Extent> extents, co_await volume.BlockStatus(range));
  std::size_t filled = 0;
  for (const Extent& extent : extents) {
    const std::uint64_t flags = extent.state == BlockState::kData ? 0 : ARK_EXTENT_HOLE;
    if (filled > 0 && into[filled - 1].flags == flags) {
      into[filled - 1].length += extent.range.length;
    } else if (filled < into.size()) {
      into[filled++] = {extent.range.offset, extent.range.length, flags};
    } else {
      break;
    }
  }
  *count = filled;
  co_return {};
}

Task<Status> Allocated(Volume& volume, std::uint64_t* bytes) {
  ARK_CO_ASSIGN(*bytes, co_await volume.AllocatedBytes());
  co_return {};
}

Task<Status> KeepOpen(ark_volume& handle, Task<Status> work) {
  ++handle.requests;
  Status status = co_await work;
  if (--handle.requests == 0) handle.idle.WakeAll();
  co_return status;
}

int Start(ark_volume* handle, Task<Status> work, ark_callback* done, void* context) {
  return handle->owner.dispatcher.Start(KeepOpen(*handle, std::move(work)), done, context);
}

}  // namespace
}  // namespace ark

const char* ark_version() { return ARK_VERSION; }

void ark_set_logger(ark_logger* logger) {
  ark::user_logger = logger;
  ark::SetLogSink(logger == nullptr ? nullptr : ark::LogToUser);
}

int ark_client_create(const ark_client_options* options, ark_client** client) {
  const ark::Result<ark_client*> made = ark::NewClient(options);
  *client = made.value_or(nullptr);
  if (made) return 0;
  ark::Log(ark::LogLevel::kError, "{}", made.error().message());
  return -made.error().ToErrno();
}

void ark_client_destroy(ark_client* client) { delete client; }

const char* ark_last_error(const ark_client* client) {
  return client->dispatcher.last_error().c_str();
}

int ark_client_fd(const ark_client* client) { return client->reactor->fd(); }

void ark_submit(ark_client* client) {
  const ark::RecyclerPool::Use pool(client->pool);
  client->dispatcher.Submit();
}

int ark_poll(ark_client* client, int64_t timeout_ns) {
  const ark::RecyclerPool::Use pool(client->pool);
  return client->dispatcher.Poll(ark::Duration(timeout_ns));
}

int ark_expects_reply(const ark_client* client) {
  return client->dispatcher.ExpectsReply() ? 1 : 0;
}

void ark_yield() { ark::Spinner::GiveWay(ark::SystemClock()); }

int ark_create(ark_client* client, const char* name, uint64_t size, ark_callback* done,
               void* context) {
  return client->dispatcher.Start(ark::Create(*client, name, size), done, context);
}

int ark_open(ark_client* client, const char* name, const ark_open_options* options,
             ark_volume** volume, ark_callback* done, void* context) {
  return client->dispatcher.Start(ark::Open(*client, name, options, volume), done, context);
}

int ark_close(ark_volume* volume, ark_callback* done, void* context) {
  return volume->owner.dispatcher.Start(ark::Close(*volume), done, context);
}

int ark_activate(ark_volume* volume, ark_callback* done, void* context) {
  return ark::Start(volume, volume->volume->Activate({}), done, context);
}

int ark_activate_as(ark_volume* volume, uint64_t tenure, uint64_t flags, ark_callback* done,
                    void* context) {
  return ark::Start(volume, ark::ActivateAs(*volume->volume, tenure, flags), done, context);
}

int ark_deactivate(ark_volume* volume, ark_callback* done, void* context) {
  return ark::Start(volume, volume->volume->Deactivate(), done, context);
}

uint64_t ark_size(const ark_volume* volume) { return volume->volume->size(); }

uint64_t ark_id(const ark_volume* volume) { return volume->volume->id().value; }

int ark_list_volumes(ark_client* client, ark_entry* entries, size_t* count, ark_callback* done,
                     void* context) {
  return client->dispatcher.Start(
      ark::FillEntries(client->client->ListVolumes(), {entries, *count}, count), done, context);
}

int ark_list_snapshots(ark_client* client, const char* volume, ark_entry* entries, size_t* count,
                       ark_callback* done, void* context) {
  return client->dispatcher.Start(
      ark::ListSnapshots(*client->client, volume, {entries, *count}, count), done, context);
}

int ark_create_snapshot(ark_client* client, const char* volume, const char* snapshot,
                        ark_callback* done, void* context) {
  return client->dispatcher.Start(
      ark::ChangeSnapshot(*client->client, &ark::Client::CreateSnapshot, volume, snapshot), done,
      context);
}

int ark_remove_snapshot(ark_client* client, const char* volume, const char* snapshot,
                        ark_callback* done, void* context) {
  return client->dispatcher.Start(
      ark::ChangeSnapshot(*client->client, &ark::Client::RemoveSnapshot, volume, snapshot), done,
      context);
}

int ark_point_time(const ark_volume* volume, int64_t* unix_ns) {
  const std::optional<ark::WallTime> time = volume->volume->point_time();
  if (!time) return 0;
  *unix_ns = time->time_since_epoch().count();
  return 1;
}

int ark_readv(ark_volume* volume, uint64_t offset, const iovec* iov, size_t count,
              ark_callback* done, void* context) {
  const ark::RecyclerPool::Use pool(volume->owner.pool);
  return ark::Start(volume, ark::Read(*volume->volume, offset, {iov, count}), done, context);
}

int ark_writev(ark_volume* volume, uint64_t offset, const iovec* iov, size_t count,
               ark_callback* done, void* context) {
  const ark::RecyclerPool::Use pool(volume->owner.pool);
  return ark::Start(volume, ark::Write(*volume->volume, offset, {iov, count}), done, context);
}

int ark_zero(ark_volume* volume, uint64_t offset, uint64_t length, ark_callback* done,
             void* context) {
  const ark::RecyclerPool::Use pool(volume->owner.pool);
  if (length == 0) return ark::Start(volume, ark::Finished({}), done, context);
  return ark::Start(volume, volume->volume->Zero({offset, length}), done, context);
}

int ark_resize(ark_volume* volume, uint64_t size, ark_callback* done, void* context) {
  return ark::Start(volume, volume->volume->Resize(size), done, context);
}

int ark_block_status(ark_volume* volume, uint64_t offset, uint64_t length, ark_extent* extents,
                     size_t* count, ark_callback* done, void* context) {
  return ark::Start(volume,
                    ark::BlockStatus(*volume->volume, {offset, length}, {extents, *count}, count),
                    done, context);
}

int ark_allocated(ark_volume* volume, uint64_t* bytes, ark_callback* done, void* context) {
  return ark::Start(volume, ark::Allocated(*volume->volume, bytes), done, context);
}
