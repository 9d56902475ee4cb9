#include "tests/sim/node.h"

#include "base/log.h"

namespace ark {
namespace {
constexpr Duration kHeartbeatPeriod = 500ms;
}  // namespace

struct Node::Daemon {
  explicit Daemon(Node& its_node)
      : node(its_node),
        process(node.world_, node.host),
        disk(process, node.medium),
        network(node.wires_, process),
        heartbeat(process, [this] { SendReport(); }),
        update(process, [this] { ReceiveState(); }),
        boot(Boot()) {}

  Task<> Boot() {
    if (!node.formatted_) node.formatted_ = (co_await Engine::Format(process, disk)).has_value();
    Result<std::unique_ptr<Engine>> opened = co_await Engine::Open(process, disk);
    if (!opened) {
      if (node.formatted_ && !opened.Is(ErrorCode::kIo)) {
        node.world_.Violation("recovery failed: " + opened.error().message());
      }
      co_return;
    }
    engine = std::move(*opened);
    const std::string address = "host" + std::to_string(node.host);
    const Result<Control::Registration> registered =
        co_await node.control_.Register(process, address, engine->capacity_bytes());
    if (!registered) co_return;
    node.id = registered->identity.server;
    node.device = registered->device;
    incarnation = registered->identity.incarnation;
    server = std::make_unique<ChunkServer>(process, network, *engine, registered->identity, [this] {
      if (!std::exchange(has_news, true)) heartbeat.Start(1ms);
    });
    listener = std::move(*network.Listen(
        address, [this](std::unique_ptr<Stream> stream) { server->Accept(std::move(stream)); }));
    SendReport();
    update.Start({});
  }

  void SendReport() {
    has_news = false;
    heartbeat.Start(kHeartbeatPeriod);
    if (node.world_.Hears(node.host, Control::kHost)) node.control_.Report(server->Report());
  }

  void ReceiveState() {
    const std::shared_ptr<const ClusterState> state = node.control_.state();
    if (state != nullptr && node.world_.Hears(Control::kHost, node.host)) {
      server->SetState(state);
    } else {
      update.Start(100ms);
    }
  }

  Node& node;
  World::Process process;
  FakeDisk disk;
  FakeNetwork network;
  std::uint64_t incarnation = 0;
  bool has_news = false;
  Timer heartbeat;
  Timer update;
  std::unique_ptr<Engine> engine;
  std::unique_ptr<ChunkServer> server;
  std::unique_ptr<Listener> listener;
  Task<> boot;
};

Node::Node(World& world, Wires& wires, Control& control, HostId its_host, std::uint64_t disk_bytes)
    : host(its_host),
      medium(world.Below(~std::uint64_t{0}), disk_bytes),
      world_(world),
      wires_(wires),
      control_(control) {}

Node::~Node() = default;

void Node::Start() {
  if (daemon_ == nullptr) daemon_ = std::make_unique<Daemon>(*this);
}

void Node::Kill() {
  if (daemon_ == nullptr) return;
  Log(LogLevel::kInfo, "server {} on host {} ends", id.value, host);
  if (const Engine* running = engine()) {
    const EngineCounts& counts = running->counts();
    world_.Reached("engine: checkpoint", counts.checkpoints);
    world_.Reached("engine: unproven log block kept", counts.verified_log_blocks);
    world_.Reached("engine: torn log block dropped", counts.torn_log_blocks);
  }
  if (server() != nullptr && world_.Hears(host, Control::kHost)) {
    control_.Lost(id, daemon_->incarnation);
  }
  daemon_.reset();
}

void Node::CutPower() {
  medium.CutPower();
  wires_.Silence(host);
  const bool blocked = world_.blocked.insert({host, Control::kHost}).second;
  Kill();
  if (blocked) world_.blocked.erase({host, Control::kHost});
}

void Node::Freeze(bool frozen) {
  if (daemon_ != nullptr) daemon_->process.frozen = frozen;
}

void Node::Notify() {
  if (server() != nullptr && !daemon_->update.running()) {
    daemon_->update.Start(world_.Between(100us, world_.Chance(0.05) ? 300ms : 3ms));
  }
}

bool Node::Works() {
  const FakeMedium::Behaviour& device = medium.behaviour();
  return server() != nullptr && !daemon_->process.frozen && !device.hung &&
         server()->Report().failure.empty();
}

ChunkServer* Node::server() { return daemon_ != nullptr ? daemon_->server.get() : nullptr; }
Engine* Node::engine() { return daemon_ != nullptr ? daemon_->engine.get() : nullptr; }

}  // namespace ark
