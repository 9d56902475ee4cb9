#include "chunk-server/daemon/server_thread.h"

#include <fmt/core.h>
#include <pthread.h>

#include <random>

#include "base/cpus.h"
#include "base/log.h"
#include "base/mailbox.h"
#include "base/recycler.h"
#include "base/tcp.h"
#include "base/text/quantities.h"
#include "base/uring/uring_disk.h"
#include "chunk-server/daemon/metrics.h"
#include "chunk-server/daemon/padding_disk.h"
#include "proto/access/porter.h"
#include "proto/admission.h"
#include "proto/control/manager_link.h"
#include "proto/dialer.h"
#include "rdma/setting.h"

namespace ark {
namespace {

// News comes in bursts.
constexpr Duration kNewsDelay = 2ms;
// The kernel closes a killed predecessor's listener a moment after the process has gone.
constexpr Duration kPortPatience = 2s;
constexpr Duration kOldPortPatience = 200ms;
constexpr Duration kPortRetryInterval = 10ms;

// Counted from the share's start.
std::vector<ByteRange> UnwrittenIn(const DeviceFile& file, ByteRange share) {
  if (file.in_memory) return {};
  std::vector<ByteRange> ranges = file.Unwritten(share);
  for (ByteRange& range : ranges) range.offset -= share.offset;
  return ranges;
}

}  // namespace

// Everything but the mailbox, and the link at its start and end, is touched only on the serving
// thread.
class ServerThread::Parts {
 public:
  Parts(UringReactor& reactor, const DeviceFile& file, ByteRange share)
      : reactor_(reactor),
        mailbox_(reactor),
        network_(reactor),
        device_(reactor, file, share),
        disk_(reactor, device_, UnwrittenIn(file, share)),
        heartbeat_(reactor, [this] { Beat(); }) {}

  Task<Result<Offer>> Recover(const Options& options) {
    const BootTime start = reactor_.Now();
    if (options.format) {
      std::random_device random;
      const std::uint64_t entropy = std::uniform_int_distribution<std::uint64_t>()(random);
      ARK_CO_TRY(co_await Engine::Format(reactor_, disk_, entropy));
    }
    memory_ = options.memory;
    if (memory_) LimitIdleMemory(memory_->idle_buffer_bytes);
    admission_.emplace(reactor_, memory_ ? memory_->requests : kDefaultAllowances);
    const std::uint64_t index_bytes = memory_ ? memory_->index_bytes : Engine::kNoMemoryLimit;
    ARK_CO_ASSIGN(engine_, co_await Engine::Open(reactor_, disk_, index_bytes));
    ARK_CO_TRY(co_await Listen(options));
    const EngineCounts& counts = engine_->counts();
    Log(LogLevel::kInfo, "{}: {} of {} used; replayed {} log blocks in {}, dropped {}, mended {}",
        listener_->address(), FormatSize(engine_->used_bytes()),
        FormatSize(engine_->capacity_bytes()), counts.replayed_log_blocks,
        FormatRoughDuration(reactor_.Now() - start), counts.torn_log_blocks,
        counts.mended_log_blocks);
    co_return Offer{listener_->address(), engine_->capacity_bytes(),
                    rdma_listener_ ? rdma_listener_->address() : ""};
  }

  // The link's threads start here, so that they do not inherit the serving thread's pinning.
  void Serve(ManagerClient& manager, ChunkServer::Identity identity,
             std::function<void(const Error&)> on_refused) {
    const auto on_state = [this](const std::shared_ptr<const ClusterState>& state) {
      mailbox_.Post([this, state] {
        if (server_) server_->SetState(state);
      });
    };
    link_ =
        std::make_unique<ServerLink>(manager, identity.cluster, on_state, std::move(on_refused));
    mailbox_.Post([this, identity] {
      server_ = std::make_unique<ChunkServer>(reactor_, network_, *engine_, identity, [this] {
        if (!std::exchange(has_news_, true)) heartbeat_.Start(kNewsDelay);
      });
      server_->UseRdma(rdma_);
      if (memory_) server_->LimitSettlingCopies(memory_->settling_copies);
      Beat();
    });
  }

  // The link ends on the caller's thread, since that can take seconds.
  void Withdraw() {
    const auto link = std::make_shared<std::promise<std::unique_ptr<ServerLink>>>();
    auto taken = link->get_future();
    mailbox_.Post([this, link] { link->set_value(std::move(link_)); });
    taken.get().reset();
  }

  void Stop(std::promise<void>& stopped) {
    mailbox_.Post([this, &stopped] { stopping_ = Quiesce(stopped); });
  }
  void Leave() {
    mailbox_.Post([this] { leaving_ = true; });
  }
  bool leaving() const { return leaving_; }

 private:
  Task<Status> Listen(const Options& options) {
    ARK_CO_TRY(CheckMayListen(options.address));
    const Network::AcceptHandler accept = [this](std::unique_ptr<Stream> stream) {
      if (server_) porter_.Receive(std::move(stream));
    };
    auto listener = network_.Listen(options.address, accept);
    const BootTime deadline =
        reactor_.Now() + (options.fallback_address ? kOldPortPatience : kPortPatience);
    while (!listener && !listener.Is(ErrorCode::kInvalid) && reactor_.Now() < deadline) {
      co_await reactor_.Sleep(kPortRetryInterval);
      listener = network_.Listen(options.address, accept);
    }
    if (!listener && options.fallback_address) {
      listener = network_.Listen(*options.fallback_address, accept);
    }
    ARK_CO_ASSIGN(listener_, std::move(listener));
    if (!options.ark_dir.empty()) rdma_ = OpenRdma(reactor_, options.ark_dir);
    if (rdma_ == nullptr) co_return Status();
    const Status listening = ListenForRdma(accept);
    if (listening) co_return Status();
    if (!rdma_->fallback)
      co_return listening.error().While("fallback is off, and RDMA cannot start");
    rdma_->absence = "the server cannot use RDMA: " + listening.error().message();
    Log(LogLevel::kWarning, "serving over TCP alone, since {}", rdma_->absence);
    co_return Status();
  }

  // On the number of its TCP port if it can, which also stays the same after a restart.
  Status ListenForRdma(const Network::AcceptHandler& accept) {
    const std::string& address = listener_->address();
    auto listener = rdma_->network->Listen(address.substr(address.rfind(':')), accept);
    if (!listener) listener = rdma_->network->Listen(":0", accept);
    if (!listener) return listener.error();
    ARK_TRY(CheckMayListen((*listener)->address()));
    rdma_listener_ = std::move(*listener);
    return {};
  }

  void Admit(std::unique_ptr<Stream> stream, Visitor visitor) {
    stream = admission_->Wrap(std::move(stream));
    if (server_ && stream) server_->Accept(std::move(stream), std::move(visitor));
  }

  void Beat() {
    if (!link_) return;
    has_news_ = false;
    heartbeat_.Start(kServerHeartbeatInterval);
    const ServerReport report = server_->Report();
    link_->Send(report);
    metrics_.Note(report, engine_->counts(), reactor_.Now());
  }

  Task<> Quiesce(std::promise<void>& stopped) {
    listener_.reset();
    rdma_listener_.reset();
    server_.reset();
    heartbeat_.Stop();
    const Status quiet = co_await engine_->Quiesce();
    if (!quiet) Log(LogLevel::kWarning, "while stopping: {}", quiet.error().message());
    stopped.set_value();
  }

  UringReactor& reactor_;
  Mailbox mailbox_;
  TcpNetwork network_;
  std::shared_ptr<RdmaAccess> rdma_;
  UringDisk device_;
  PaddingDisk disk_;
  std::optional<MemoryPlan> memory_;
  std::optional<Admission> admission_;
  std::unique_ptr<Engine> engine_;
  ServerMetrics metrics_;
  Timer heartbeat_;
  bool has_news_ = false;
  bool leaving_ = false;
  std::unique_ptr<ServerLink> link_;
  std::unique_ptr<ChunkServer> server_;
  Porter porter_{reactor_, std::bind_front(&Parts::Admit, this)};
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<Listener> rdma_listener_;
  Task<> stopping_;
};

ServerThread::ServerThread(const DeviceFile& file, Options options)
    : thread_([this, &file, options = std::move(options)] { Run(file, options); }) {}

void ServerThread::Run(const DeviceFile& file, const Options& options) {
  pthread_setname_np(pthread_self(), "ark-serve");
  const Status pinned = options.cpu ? PinThisThread(*options.cpu) : Status();
  const auto reactor = UringReactor::Create(options.spin);
  if (!pinned || !reactor) {
    recovered_.set_value(pinned ? reactor.error() : pinned.error());
    return;
  }
  Parts parts(**reactor, file, options.share);
  Result<Offer> offer = (*reactor)->BlockOn(parts.Recover(options));
  const bool recovered = offer.has_value();
  if (recovered) parts_ = &parts;
  recovered_.set_value(std::move(offer));
  if (recovered) (*reactor)->RunUntil([&parts] { return parts.leaving(); });
}

Result<ServerThread::Offer> ServerThread::WaitUntilRecovered() {
  return recovered_.get_future().get();
}

void ServerThread::Serve(ManagerClient& manager, ChunkServer::Identity identity,
                         std::function<void(const Error&)> on_refused) {
  parts_->Serve(manager, identity, std::move(on_refused));
}

void ServerThread::Withdraw() { parts_->Withdraw(); }

std::future<void> ServerThread::Stop() {
  std::future<void> stopped = stopped_.get_future();
  parts_->Stop(stopped_);
  return stopped;
}

ServerThread::~ServerThread() {
  if (parts_ != nullptr) parts_->Leave();
  thread_.join();
}

}  // namespace ark
