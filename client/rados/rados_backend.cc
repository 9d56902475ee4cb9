#include "client/rados/rados_backend.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <cerrno>

#include "client/rados/fence.h"
#include "client/rados/monitors.h"
#include "client/rados/objects.h"
#include "client/rados/rados_device.h"

namespace ark::ceph {
namespace {

// All that it takes to reach a pool. Devices keep copies.
struct Site {
  Reactor* reactor;
  ClusterId cluster;
  Locator locator;
  AskAccess ask;
};

Task<Result<std::shared_ptr<Context>>> ConnectAsHost(const Site& site, VolumeId volume,
                                                     Space& space) {
  const auto connect =
      [locator = site.locator,
       name = NamespaceOf(site.cluster, volume)]() -> Result<std::shared_ptr<Context>> {
    ARK_ASSIGN(std::shared_ptr<Connection> connection, Connection::OfHost(locator));
    return Context::Open(std::move(connection), locator, name);
  };
  return space.Run(connect);
}

std::unique_ptr<Space> HostSpace(const Site& site, VolumeId volume, Duration limit) {
  return std::make_unique<Space>(*site.reactor, limit,
                                 std::bind_front(ConnectAsHost, site, volume));
}

Task<Result<std::string>> MakeAccess(Site site, VolumeId volume, WriterEpoch writer,
                                     Duration limit) {
  const std::unique_ptr<Space> space = HostSpace(site, volume, limit);
  const bool writing = writer != WriterEpoch();
  if (writing) {
    ARK_CO_TRY(co_await Fence(*space, {.writer = writer}));
  } else {
    ARK_CO_TRY(co_await CheckNotRemoved(*space));
  }
  const auto make = [context = space->context(), writing] { return AccessTo(*context, writing); };
  ARK_CO_ASSIGN(const Access access, co_await space->Run(make));
  co_return EncodeAccess(access);
}

// With a connection of its own, and the volume's key.
Task<Result<std::shared_ptr<Context>>> ConnectAsGuest(Site site, VolumeId volume,
                                                      WriterEpoch writer, Duration limit,
                                                      Space& space) {
  const Task<Result<std::string>> asking =
      site.ask ? site.ask(volume, writer) : MakeAccess(site, volume, writer, limit);
  ARK_CO_ASSIGN(const std::string granted, co_await asking);
  ARK_CO_ASSIGN(const Access access, DecodeAccess(granted));
  const auto connect =
      [locator = site.locator, access,
       name = NamespaceOf(site.cluster, volume)]() -> Result<std::shared_ptr<Context>> {
    ARK_ASSIGN(std::shared_ptr<Connection> connection, Connection::With(locator, access));
    return Context::Open(std::move(connection), locator, name);
  };
  co_return co_await space.Run(connect);
}

std::unique_ptr<Space> GuestSpace(const Site& site, const BackendOptions& options, Duration limit) {
  return std::make_unique<Space>(
      *site.reactor, limit,
      std::bind_front(ConnectAsGuest, site, options.volume, options.writer, limit));
}

class RadosBackend final : public Backend {
 public:
  RadosBackend(Site site, std::uint64_t shard_bytes)
      : site_(std::move(site)), shard_bytes_(shard_bytes) {}

  std::unique_ptr<BlockDevice> Open(BackendOptions options) override {
    options.writer = {};
    std::unique_ptr<Space> space = site_.ask
                                       ? GuestSpace(site_, options, options.stall_limit)
                                       : HostSpace(site_, options.volume, options.stall_limit);
    return OpenDevice(std::move(space), shard_bytes_, options).device;
  }

  Task<Result<WritableDevice>> OpenWriter(BackendOptions options, Duration limit) override {
    std::unique_ptr<Space> space = GuestSpace(site_, options, limit);
    ARK_CO_TRY(co_await Enrol(*space, options.writer));
    space->set_limit(options.stall_limit);
    co_return OpenDevice(std::move(space), shard_bytes_, options);
  }

  Task<Status> Fence(VolumeId volume, WriterEpoch writer, Duration limit) override {
    const std::unique_ptr<Space> space = HostSpace(site_, volume, limit);
    co_return co_await ceph::Fence(*space, {.writer = writer});
  }

  Task<Result<std::string>> Admit(VolumeId volume, WriterEpoch writer, Duration limit) override {
    return MakeAccess(site_, volume, writer, limit);
  }

  // The head stays, to turn away a writer or a fill that comes late.
  Task<Status> Free(VolumeId volume, Duration limit) override {
    const std::unique_ptr<Space> space = HostSpace(site_, volume, limit);
    ARK_CO_TRY(co_await ceph::Fence(*space, {.removed = true}));
    ARK_CO_TRY(co_await RemoveShards(*space, shard_bytes_));
    const auto remove = [context = space->context()] { return RemoveKeys(*context); };
    co_return co_await space->Run(remove);
  }

  Task<Result<PoolReport>> Inspect(Duration limit) override {
    const std::unique_ptr<Space> space = HostSpace(site_, VolumeId(), limit);
    const Status reached = co_await CheckNotRemoved(*space);
    if (reached.Is(ErrorCode::kFenced) || reached.Is(ErrorCode::kDenied)) {
      Connection::ForgetHost(site_.locator);
    }
    ARK_CO_TRY(reached);
    const auto ask = [context = space->context(), pool = site_.locator.pool] {
      return AskHealth(*context, pool);
    };
    co_return co_await space->Run(ask);
  }

 private:
  Site site_;
  std::uint64_t shard_bytes_;
};

Result<Locator> Complete(Locator locator) {
  const std::string& name = locator.pool_name;
  // It becomes part of the volumes' capabilities.
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '_' || c == '-';
  };
  if (name.empty() || !std::ranges::all_of(name, plain)) {
    return Error(ErrorCode::kInvalid,
                 "the name of the Ceph pool may have only letters, digits, '.', '_' and '-'");
  }
  ARK_ASSIGN(const std::shared_ptr<Connection> connection, Connection::OfHost(locator));
  ARK_ASSIGN(locator.fsid, connection->Fsid());
  locator.pool = Rados().pool_lookup(connection->handle(), name.c_str());
  if (locator.pool == -ENOENT) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("Ceph has no pool '{}'; make it with `ceph osd pool create`", name));
  }
  if (locator.pool < 0) return RadosError(static_cast<int>(locator.pool), "finding Ceph's pool");
  ARK_ASSIGN(const Json settings,
             connection->Query(
                 Json::Object({{"prefix", "osd pool get"}, {"pool", name}, {"var", "all"}})));
  if (settings["erasure_code_profile"].AsString()) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("Ceph's pool '{}' is erasure-coded; name a replicated one", name));
  }
  return locator;
}

}  // namespace
}  // namespace ark::ceph

namespace ark {

Result<std::unique_ptr<Backend>> OpenRadosBackend(Reactor& reactor, ClusterId cluster,
                                                  ceph::Locator locator, std::uint64_t shard_bytes,
                                                  AskAccess ask) {
  return std::make_unique<ceph::RadosBackend>(
      ceph::Site{&reactor, cluster, std::move(locator), std::move(ask)}, shard_bytes);
}

Task<Result<ceph::Locator>> FindCephPool(Reactor& reactor, ceph::Locator named, Duration limit) {
  ceph::Courier courier(reactor);
  const auto complete = [named] { return ceph::Complete(named); };
  co_return co_await courier.Run(complete, limit);
}

}  // namespace ark
