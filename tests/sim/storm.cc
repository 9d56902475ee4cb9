#include "tests/sim/storm.h"

#include <algorithm>
#include <array>

#include "base/log.h"
#include "tests/sim/cluster.h"

namespace ark {
namespace {

constexpr int kFaultsPerStorm = 14;

// Noted where they happen.
constexpr std::array kRarePaths{"engine: checkpoint",
                                "engine: unproven log block kept",
                                "engine: torn log block dropped",
                                "guest: change acknowledged",
                                "guest: fenced",
                                "guest: pool full",
                                "guest: volume removed",
                                "map: groups split",
                                "map: group below its quorum",
                                "map: server joining",
                                "network: bit flipped",
                                "network: connection delayed",
                                "network: connection reset"};

SimCluster::Shape ShapeOf(std::uint64_t seed) {
  World dice(~seed);
  SimCluster::Shape shape{.servers = 3 + static_cast<int>(dice.Below(3))};
  if (dice.Chance(0.2)) shape.replicas = static_cast<std::uint8_t>(1 + dice.Below(2));
  if (dice.Chance(0.2)) shape.shard_bytes = 2 * kMiB;
  if (dice.Chance(0.5)) shape.disk_bytes = 16 * kMiB;
  return shape;
}

class Storm {
 public:
  explicit Storm(StormOptions options) : cluster_(options.seed, ShapeOf(options.seed)) {
    for (Node& node : cluster_.nodes) node.medium.behaviour().ignore_syncs = options.ignore_syncs;
  }

  StormOutcome Run() {
    const std::uint64_t size = world_.Chance(0.1) ? 9 * kMiB : 2560 * kKiB + kSectorBytes;
    volume_ = cluster_.Await(cluster_.CreateVolume(size), "creating a volume").value_or(nullptr);
    if (volume_ != nullptr) {
      volume_->may_be_corrupt = [this] { return MayLoseToRot(); };
      faults_.Spawn(TakeOver());
      cluster_.NewReader(*volume_).Start(2);
      Rage();
      Calm();
    }
    Tally();
    return {world_.violation, world_.reached};
  }

 private:
  struct Fault {
    const char* name;
    Task<> (Storm::*cause)();
  };
  static const std::vector<Fault> kFaults;

  // Each storm has its own few kinds of fault, so that some storms pile up one kind.
  void Rage() {
    std::vector<const Fault*> kinds;
    for (std::uint64_t left = 2 + world_.Below(8); left > 0; --left) {
      kinds.push_back(&kFaults[world_.Below(kFaults.size())]);
    }
    for (int i = 0; i < kFaultsPerStorm && world_.violation.empty(); ++i) {
      Pass(world_.Between(0ms, world_.Chance(0.3) ? 5ms : 1200ms));
      // Most faults strike while a device is writing.
      if (world_.Chance(0.7)) {
        const FakeMedium& medium = AnyNode().medium;
        const std::uint64_t writes = medium.counts().writes;
        world_.RunUntil(500ms, [&] { return medium.counts().writes > writes; });
        Pass(world_.Between(0us, 600us));
      }
      const Fault& fault = *kinds[world_.Below(kinds.size())];
      Log(LogLevel::kInfo, "fault: {}", fault.name);
      world_.Reached(std::string("fault: ") + fault.name);
      faults_.Spawn((this->*fault.cause)());
    }
  }

  void Pass(Duration time) {
    world_.RunUntil(time, [this] { return !world_.violation.empty(); });
  }

  void Calm() {
    const auto until = [this](const char* failure, auto done) {
      if (world_.violation.empty() && !world_.RunUntil(SimCluster::kPatience, done)) {
        world_.Violation(failure);
      }
    };
    until("a fault never ended", [this] { return faults_.empty(); });
    for (Node& node : cluster_.nodes) {
      if (&node == lost_) continue;
      // An operator restarts a server whose device has recovered from errors.
      if (node.server() == nullptr || !node.server()->Report().failure.empty()) node.Kill();
      node.Start();
    }
    for (Guest& guest : cluster_.guests) guest.Stop();
    until("a guest's request never finished",
          [this] { return std::ranges::all_of(cluster_.guests, &Guest::idle); });
    if (!world_.violation.empty() || !cluster_.AwaitWhole()) return;
    if (rotted_) {
      const auto lost = cluster_.Await(cluster_.control.Scrub(), "the scrub");
      if (lost && lost->value_or(1) > 0 && !MayLoseToRot()) world_.Violation("scrub lost blocks");
    }
    if (cluster_.AwaitWhole()) cluster_.Audit();
  }

  void Tally() {
    cluster_.control.Tally();
    for (const Fault& fault : kFaults) world_.Reached(std::string("fault: ") + fault.name, 0);
    for (const char* path : kRarePaths) world_.Reached(path, 0);
    for (Node& node : cluster_.nodes) {
      const FakeMedium::Counts& counts = node.medium.counts();
      world_.Reached("disk: torn block", counts.torn_blocks);
      world_.Reached("disk: lost block", counts.lost_blocks);
      world_.Reached("disk: read error", counts.read_errors);
      world_.Reached("disk: write error", counts.write_errors);
      world_.Reached("disk: sync error", counts.sync_errors);
      world_.Reached("disk: hung call", counts.hung_calls);
      world_.Reached("disk: bit flipped", counts.flipped_bits);
      const ServerReport report =
          node.server() != nullptr ? node.server()->Report() : ServerReport();
      world_.Reached("server: block mended", report.mended_blocks);
      world_.Reached("server: shard copied to a joining server", report.repaired_bytes > 0 ? 1 : 0);
      node.Kill();
    }
  }

  Node& AnyNode() {
    for (;;) {
      Node& node = cluster_.nodes[world_.Below(cluster_.nodes.size())];
      if (&node != lost_) return node;
    }
  }
  HostId AnyHost() {
    if (world_.Chance(0.2)) return Control::kHost;
    if (world_.Chance(0.7) || cluster_.guests.empty()) return AnyNode().host;
    return std::next(cluster_.guests.begin(),
                     static_cast<long>(world_.Below(cluster_.guests.size())))
        ->process.host;
  }
  // Shorter and longer than it takes to be suspected.
  Task<> AWhile() { return world_.loop.Sleep(world_.Between(0ms, world_.Chance(0.4) ? 50ms : 5s)); }
  void Restart(Node& node) {
    if (&node != lost_) node.Start();
  }

  // Only the first device ever loses data, so that the promises apply.
  Node& Victim() { return cluster_.nodes.front(); }
  // It holds the only copy of a block while it is alone in a group, and also when a crash has left
  // it the only one with a write that was never acknowledged.
  bool MayLoseToRot() {
    return rotted_ && (rotted_unsettled_ || cluster_.were_alone.contains(Victim().id));
  }
  void NoteRot() {
    rotted_ = true;
    rotted_unsettled_ = rotted_unsettled_ || !cluster_.IsWhole();
  }

  Task<> KillServer() {
    Node& node = AnyNode();
    node.Kill();
    co_await AWhile();
    Restart(node);
  }

  Task<> CutPower() {
    Node& node = AnyNode();
    node.CutPower();
    co_await AWhile();
    Restart(node);
  }

  Task<> Blackout() {
    for (Node& node : cluster_.nodes) node.CutPower();
    faults_.Spawn(KillManager());
    if (world_.Chance(0.5)) faults_.Spawn(KillWriter());
    for (std::size_t i = 0; i < cluster_.nodes.size(); ++i) faults_.Spawn(StartLater(i));
    co_return;
  }

  Task<> StartLater(std::size_t index) {
    co_await AWhile();
    Restart(cluster_.nodes[index]);
  }

  Task<> FreezeServer() {
    Node& node = AnyNode();
    node.Freeze(true);
    co_await AWhile();
    node.Freeze(false);
  }

  Task<> Block(HostId from, HostId to) {
    world_.blocked.insert({from, to});
    co_await AWhile();
    world_.blocked.erase({from, to});
  }
  Task<> PartitionOneWay() { return Block(AnyHost(), AnyHost()); }

  // The server still hears its clients, and does not know that it has been replaced.
  Task<> CutOffFromManager() {
    const HostId host = AnyNode().host;
    const std::array links{std::pair(host, Control::kHost), std::pair(Control::kHost, host),
                           std::pair(Control::kHost, AnyHost())};
    world_.blocked.insert(links.begin(), links.end());
    co_await world_.loop.Sleep(world_.Between(2s, 6s));
    for (const auto& link : links) world_.blocked.erase(link);
  }

  Task<> DisturbConnection() {
    const std::uint64_t kind = world_.Below(3);
    if (kind == 0) cluster_.wires.ResetOne();
    if (kind == 1) cluster_.wires.CorruptOne();
    if (kind == 2) cluster_.wires.HoldOne(world_.Between(1ms, 6s));
    co_return;
  }

  Task<> HangDevice() {
    FakeMedium& medium = AnyNode().medium;
    medium.behaviour().hung = true;
    co_await AWhile();
    medium.behaviour().hung = false;
  }

  Task<> FailWrites() {
    Node& node = AnyNode();
    FakeMedium::Behaviour& device = node.medium.behaviour();
    (world_.Chance(0.5) ? device.write_error : device.sync_error) = 0.3;
    co_await AWhile();
    device.write_error = device.sync_error = 0;
    co_await AWhile();
    // Only losing power drops what a failed sync left in the cache.
    node.CutPower();
    Restart(node);
  }

  Task<> FailReads() {
    NoteRot();
    Victim().medium.behaviour().read_error = 0.2;
    co_await AWhile();
    Victim().medium.behaviour().read_error = 0;
    // It may have failed to start meanwhile.
    if (Victim().server() == nullptr) Victim().Kill();
    Restart(Victim());
  }

  // Guests' data, which the model's pattern gives away: a sector of it repeats one word.
  //
  // The newest write has one copy of its metadata, and no proof that it was whole, for 50 ms more.
  // A server that dies meanwhile and then rots there may refuse to start, or take the write for
  // torn. So only the data of three-replica pools rots at once; docs/fault-model.md has the rest.
  Task<> Rot() {
    NoteRot();
    FakeMedium& medium = Victim().medium;
    const std::vector<std::uint64_t> offsets = medium.WrittenOffsets();
    std::map<std::uint64_t, Buffer> later;
    for (int i = 0; i < 8; ++i) {
      const std::uint64_t offset = offsets[world_.Below(offsets.size())];
      const Buffer block = Buffer::CopyOf(medium.Peek(offset).bytes());
      if (IsGuestData(block) && cluster_.shape.replicas == 3) {
        medium.FlipBit(offset + world_.Below(kBlockBytes));
      } else if (IsGuestData(block) || !std::exchange(metadata_rotted_, true)) {
        // One copy of the metadata may rot, but not both.
        later[offset] = block;
      }
    }
    for (int tick = 0; tick < 100; ++tick) {
      if (!Victim().Works()) co_return;
      co_await world_.loop.Sleep(1ms);
    }
    NoteRot();
    for (const auto& [offset, block] : later) {
      if (!std::ranges::equal(medium.Peek(offset).bytes(), block.bytes())) continue;
      medium.FlipBit(offset + world_.Below(IsGuestData(block) ? kBlockBytes : 48));
    }
  }
  static bool IsGuestData(const Buffer& block) {
    return block.As<std::uint64_t>()[0] == block.As<std::uint64_t>()[1];
  }

  Task<> LoseDevice() {
    if (lost_ != nullptr || cluster_.shape.replicas < 3) co_return;
    lost_ = &Victim();
    lost_->CutPower();
    co_await AWhile();
    cluster_.AddNode().Start();
    const Status removed = co_await cluster_.control.RemoveDevice(lost_->device);
    if (!removed) world_.Violation("removing a device: " + removed.error().message());
  }

  Task<> AddDevice() {
    if (cluster_.nodes.size() < 7) cluster_.AddNode().Start();
    co_return;
  }

  Task<> DrainDevice() {
    if (cluster_.shape.servers < 4 || std::exchange(drained_, true)) co_return;
    (void)co_await cluster_.control.DrainDevice(cluster_.nodes[1].device);
  }

  Task<> KillManager() {
    cluster_.control.KillManager();
    co_await AWhile();
    cluster_.control.StartManagers();
  }

  Task<> FreezeManager() {
    cluster_.control.FreezeManager(true);
    co_await AWhile();
    cluster_.control.FreezeManager(false);
  }

  Task<> LoseEtcd() {
    cluster_.control.SetEtcdDown(true);
    co_await AWhile();
    cluster_.control.SetEtcdDown(false);
  }

  Task<> DisturbEtcd() {
    cluster_.control.SetEtcdFlaky(true);
    co_await AWhile();
    cluster_.control.SetEtcdFlaky(false);
  }

  Task<> StepClock() {
    world_.clock.StepWall(world_.Between(0s, 7200s) - 3600s);
    co_return;
  }

  // The old writer goes on trying.
  Task<> TakeOver() {
    if (std::exchange(taking_over_, true)) co_return;
    writer_ = co_await cluster_.NewWriter(*volume_);
    taking_over_ = false;
    writer_->Start(1 + static_cast<int>(world_.Below(8)));
  }

  Task<> KillWriter() {
    if (writer_ != nullptr) cluster_.KillGuest(*std::exchange(writer_, nullptr));
    return TakeOver();
  }

  Task<> Scrub() { (void)co_await cluster_.control.Scrub(); }

  // Another volume takes all the space, and is removed under its guest.
  Task<> FillPool() {
    if (cluster_.shape.disk_bytes > 16 * kMiB || std::exchange(volume_->may_be_full, true))
      co_return;
    VolumeTruth& hog = *co_await cluster_.CreateVolume(16 * kMiB);
    hog.may_be_full = true;
    hog.may_be_corrupt = volume_->may_be_corrupt;
    Guest& guest = *co_await cluster_.NewWriter(hog);
    {
      const Task<> filling = Fill(guest, hog.size);
      co_await world_.loop.Sleep(world_.Between(1s, 4s));
    }
    guest.Start(1);
    hog.removed = true;
    (void)co_await cluster_.control.RemoveVolume(hog.id);
  }

  static Task<> Fill(Guest& guest, std::uint64_t size) {
    Status status = co_await guest.Fence();
    for (std::uint64_t at = 0; at < size && status; at += 256 * kKiB) {
      status = co_await guest.Write({at, 256 * kKiB});
    }
  }

  SimCluster cluster_;
  World& world_ = cluster_.world;
  VolumeTruth* volume_ = nullptr;
  Guest* writer_ = nullptr;
  Node* lost_ = nullptr;
  bool taking_over_ = false;
  bool rotted_ = false;
  bool rotted_unsettled_ = false;
  bool metadata_rotted_ = false;
  bool drained_ = false;
  TaskScope faults_;
};

const std::vector<Storm::Fault> Storm::kFaults{
    {"server killed", &Storm::KillServer},
    {"power cut", &Storm::CutPower},
    {"power cut everywhere", &Storm::Blackout},
    {"server frozen", &Storm::FreezeServer},
    {"one-way partition", &Storm::PartitionOneWay},
    {"server cut off from the manager", &Storm::CutOffFromManager},
    {"connection disturbed", &Storm::DisturbConnection},
    {"device hangs", &Storm::HangDevice},
    {"writes fail", &Storm::FailWrites},
    {"reads fail", &Storm::FailReads},
    {"rot", &Storm::Rot},
    {"device lost", &Storm::LoseDevice},
    {"device added", &Storm::AddDevice},
    {"device drained", &Storm::DrainDevice},
    {"manager killed", &Storm::KillManager},
    {"manager frozen", &Storm::FreezeManager},
    {"etcd down", &Storm::LoseEtcd},
    {"etcd flaky", &Storm::DisturbEtcd},
    {"clock stepped", &Storm::StepClock},
    {"writer replaced", &Storm::TakeOver},
    {"writer killed", &Storm::KillWriter},
    {"scrub", &Storm::Scrub},
    {"pool filled", &Storm::FillPool},
};

}  // namespace

StormOutcome RunStorm(StormOptions options) { return Storm(options).Run(); }

}  // namespace ark
