#include "chunk-server/daemon/daemon.h"

#include <fmt/core.h>
#include <malloc.h>
#include <sys/prctl.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdio>
#include <cstdlib>

#include "base/daemon.h"
#include "base/log.h"
#include "chunk-server/daemon/server_thread.h"
#include "proto/control/manager_client.h"

namespace ark {
namespace {

constexpr Duration kRegisterRetryIntervalMin = 20ms;
constexpr Duration kRegisterRetryIntervalMax = 500ms;
// A hung device must not hold up a stop, which is as safe as a crash without it.
constexpr Duration kStopPatience = 2s;
// Nor must a hung manager.
constexpr Duration kWithdrawPatience = 1s;
constexpr Duration kWithdrawRecheck = 10ms;

struct Endpoint {
  std::string WithPort(unsigned number) const { return fmt::format("{}:{}", host, number); }

  std::string host;
  std::uint16_t port = 0;
};

Result<Endpoint> ParseEndpoint(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  Endpoint endpoint{address.substr(0, colon)};
  const char* end = address.data() + address.size();
  const auto parsed = std::from_chars(address.data() + (colon + 1), end, endpoint.port);
  if (colon == std::string::npos || parsed.ec != std::errc() || parsed.ptr != end) {
    return Error(ErrorCode::kInvalid, fmt::format("'{}' is not a HOST:PORT address", address));
  }
  return endpoint;
}

// Empty if there is none. Under systemd the managers are listed, and only the variable names it.
std::string HostFolder(const ChunkOptions& options) {
  const char* variable = secure_getenv("ARK_DIR");
  return options.ark_dir.empty() && variable != nullptr ? variable : options.ark_dir;
}

class ChunkDaemon {
 public:
  explicit ChunkDaemon(const ChunkOptions& options)
      : options_(options),
        manager_(options.managers.empty() ? ManagerClient(options.ark_dir)
                                          : ManagerClient(options.managers)) {}

  Status Start() {
    for (const std::string& manager : options_.managers) ARK_TRY(ParseEndpoint(manager));
    ARK_ASSIGN(listen_, ParseEndpoint(options_.listen));
    if (listen_.host == "0.0.0.0" || listen_.host == "[::]") {
      return Error(ErrorCode::kInvalid,
                   "--listen needs the address at which others reach this host");
    }
    // Before a device is made, and again once its label has told the number of threads.
    ARK_TRY(CheckMemory(options_.device.threads.value_or(1)));
    Result<Device> device = Device::Claim(options_.device);
    if (!device) return AboutDevice(device.error());
    device_.emplace(std::move(*device));
    ARK_TRY(CheckMemory(device_->label().threads));

    Status joined = Join(*device_);
    // Never otherwise, so that --force does no harm if it is left on the command line.
    if (options_.device.force && (joined.Is(ErrorCode::kCorrupt) || disowned_)) {
      Log(LogLevel::kWarning, "erasing the device, because {}", joined.error().message());
      threads_.clear();
      joined = device_->Erase(device_->label().threads);
      if (joined) joined = Join(*device_);
    }
    if (!joined) return AboutDevice(joined.error());
    serving_ = true;
    return {};
  }

  // Leaves the map while still serving, so that guests wait neither for the exit nor for etcd. To
  // the protocol, this is a server that has lost touch with the manager.
  void Withdraw() {
    if (!serving_) return;
    const auto done = std::make_shared<std::promise<void>>();
    const std::future<void> finished = done->get_future();
    std::thread([this, done] {
      for (const auto& thread : threads_) thread->Withdraw();
      while (IsInMap()) std::this_thread::sleep_for(kWithdrawRecheck);
      done->set_value();
    }).detach();
    finished.wait_for(kWithdrawPatience);
  }

  // On any thread.
  [[noreturn]] void Exit(const Status& outcome) {
    exiting_.lock();
    if (serving_) {
      const auto deadline = std::chrono::steady_clock::now() + kStopPatience;
      std::vector<std::future<void>> stops;
      stops.reserve(threads_.size());
      for (const auto& thread : threads_) stops.push_back(thread->Stop());
      for (const auto& stop : stops) stop.wait_until(deadline);
    }
    if (!outcome) fmt::print(stderr, "error: {}\n", outcome.error().message());
    // Other threads may be stuck in the device or in a call to the manager.
    std::_Exit(outcome ? EXIT_SUCCESS : EXIT_FAILURE);
  }

 private:
  // False also if no manager says, since then none will change the map either.
  bool IsInMap() {
    const auto catalog = manager_.Call(manager_rpc::kGetCatalog, {}, kWithdrawPatience);
    if (!catalog) return false;
    const Result<ClusterMap> map = DecodeMap(catalog->map());
    return map && std::ranges::any_of(servers_, [&](ServerId id) {
             const Server* server = map->FindServer(id);
             return server != nullptr && server->up;
           });
  }

  Status CheckMemory(std::uint32_t threads) const {
    const Status enough = CheckMemoryLimit(options_.memory_bytes, threads);
    return enough ? enough : enough.error().While("--memory-limit");
  }

  Error AboutDevice(const Error& error) const {
    std::string message =
        fmt::format("cannot use device '{}': {}", options_.device.path, error.message());
    if (error.code() == ErrorCode::kCorrupt || error.code() == ErrorCode::kExists || disowned_) {
      message +=
          "\nTo erase it and use it as a new, empty device, add --force; or run 'ark device "
          "replace DEVICE PATH --force'.";
    }
    return {error.code(), std::move(message)};
  }

  Status Join(Device& device) {
    Label label = device.label();
    if (listen_.port + label.threads - 1 > UINT16_MAX) {
      return Error(ErrorCode::kInvalid, "each thread needs a port; choose a lower one");
    }
    v1::RegisterDeviceRequest request;
    ARK_TRY(RecoverShares(device, label, request));
    // Before anyone knows the device, or the next start would empty it under the same name.
    label.formatted = 1;
    if (label != device.label()) ARK_TRY(device.Relabel(label));

    request.set_request_id(NewRequestId());
    request.set_cluster(label.cluster.value);
    request.set_uuid(label.UuidText());
    request.set_name(options_.name);
    request.set_host(options_.host);
    request.set_rack(options_.rack);
    request.set_path(options_.device.path);
    ARK_ASSIGN(const v1::RegisterDeviceResponse response, Register(request));
    if (static_cast<std::size_t>(response.servers_size()) != threads_.size()) {
      return Error(ErrorCode::kInvalid, "the manager named the wrong number of servers");
    }
    if (label.cluster != ClusterId(response.cluster())) {
      label.cluster = ClusterId(response.cluster());
      ARK_TRY(device.Relabel(label));
    }
    auto thread = threads_.begin();
    for (const v1::ServerIdentity& server : response.servers()) {
      Log(LogLevel::kInfo, "serving as server {} of device {}", server.server(), response.device());
      servers_.emplace_back(server.server());
      (*thread++)->Serve(manager_, {label.cluster, ServerId(server.server()), server.incarnation()},
                         [this](const Error& error) { Exit(AboutDevice(error)); });
    }
    return {};
  }

  // Notes where each share listens in both `label` and `request`.
  Status RecoverShares(const Device& device, Label& label, v1::RegisterDeviceRequest& request) {
    for (std::uint32_t i = 0; i < label.threads; ++i) {
      ServerThread::Options share{
          .share = label.Share(i), .format = label.formatted == 0, .spin = options_.spin};
      share.ark_dir = HostFolder(options_);
      if (!options_.cpus.empty()) share.cpu = options_.cpus[i % options_.cpus.size()];
      if (options_.memory_bytes != 0) {
        share.memory = PlanMemory(options_.memory_bytes, label.threads, label.share_bytes);
      }
      // The old port lets clients find the server without a new map.
      share.address = listen_.WithPort(listen_.port == 0 ? label.ports[i] : listen_.port + i);
      if (listen_.port == 0) share.fallback_address = listen_.WithPort(0);
      threads_.push_back(std::make_unique<ServerThread>(device.file(), std::move(share)));
    }
    Status outcome;
    for (std::uint32_t i = 0; i < label.threads; ++i) {
      const Result<ServerThread::Offer> offer = threads_[i]->WaitUntilRecovered();
      if (!offer) {
        outcome = offer.error();
        continue;
      }
      label.ports[i] = ParseEndpoint(offer->address)->port;
      v1::ServerOffer& server = *request.add_servers();
      server.set_address(offer->address);
      server.set_rdma_address(offer->rdma_address);
      server.set_capacity_bytes(offer->capacity_bytes);
    }
    return outcome;
  }

  Result<v1::RegisterDeviceResponse> Register(const v1::RegisterDeviceRequest& request) {
    for (Duration pause = kRegisterRetryIntervalMin;;
         pause = std::min(2 * pause, kRegisterRetryIntervalMax)) {
      auto response = manager_.Call(manager_rpc::kRegisterDevice, request);
      // Not kDenied: that the host's credential is refused says nothing about the data.
      disowned_ = response.Is(ErrorCode::kFenced);
      if (response || disowned_ || response.Is(ErrorCode::kDenied) ||
          response.Is(ErrorCode::kInvalid) || response.Is(ErrorCode::kUnsupported)) {
        return response;
      }
      if (pause == kRegisterRetryIntervalMin) {
        Log(LogLevel::kWarning, "waiting for a manager: {}", response.error().message());
      }
      std::this_thread::sleep_for(pause);
    }
  }

  const ChunkOptions& options_;
  Endpoint listen_;
  ManagerClient manager_;
  std::optional<Device> device_;
  std::vector<std::unique_ptr<ServerThread>> threads_;
  std::vector<ServerId> servers_;
  bool disowned_ = false;
  std::atomic<bool> serving_ = false;  // From then on, threads_ and servers_ do not change.
  std::mutex exiting_;
};

}  // namespace

void RunChunkDaemon(const ChunkOptions& options) {
  // An arena for each thread, so that none waits for another's as its index grows.
  mallopt(M_ARENA_MAX, 2 * kThreadsMax);
  if (options.memory_bytes != 0) {
    // Large buffers that are freed go back to the kernel at once, and no page is larger than asked.
    mallopt(M_MMAP_THRESHOLD, 128 * kKiB);
    mallopt(M_TRIM_THRESHOLD, kMiB);
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  }
  ChunkDaemon daemon(options);
  // Starting can take for ever, and this thread has to notice a signal meanwhile.
  std::thread([&daemon] {
    if (const Status started = daemon.Start(); !started) daemon.Exit(started);
  }).detach();
  WaitForTermination();
  daemon.Withdraw();
  daemon.Exit({});
}

}  // namespace ark
