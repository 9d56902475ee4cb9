// A restore on the simulated cluster, from real stores, while a guest writes and everything dies.

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "ark-store/point_server.h"
#include "client/restoring/fill.h"
#include "client/restoring/restoring_device.h"
#include "client/restoring/stored_parent.h"
#include "proto/history/batch.h"
#include "tests/sim/cluster.h"
#include "tests/sim/memory_folder.h"
#include "tests/support/results.h"

namespace ark {
namespace {

constexpr std::uint64_t kSize = 4 * kMiB;
constexpr HistoryKey kParent{ClusterId(1), VolumeId(1)};
constexpr HostId kAgentHost = 200;
constexpr HostId kGuestHost = 201;
constexpr HostId kFirstStoreHost = 202;

// A store's folder, and its process while that runs.
class StoreHost {
 public:
  StoreHost(SimCluster& cluster, HostId host) : cluster_(cluster), host_(host) { Start(); }

  void Start() {
    if (!daemon_) daemon_.emplace(cluster_, host_, folder, address());
  }
  void Kill() { daemon_.reset(); }
  Store& store() { return *daemon_.value().store; }
  std::string address() const { return fmt::format("127.0.0.{}:1", host_); }

  const std::shared_ptr<MemoryFolder> folder = std::make_shared<MemoryFolder>();

 private:
  struct Daemon {
    Daemon(SimCluster& cluster, HostId host, std::shared_ptr<Folder> its_folder,
           const std::string& address)
        : process(cluster.world, host),
          network(cluster.wires, process),
          store(Store::Load({.folder = std::move(its_folder), .clock = &cluster.world.clock})
                    .value()),
          server(process, *store) {
      ARK_CHECK(server.Listen(network, address).has_value());
    }
    World::Process process;
    FakeNetwork network;
    std::unique_ptr<Store> store;
    PointServer server;
  };

  SimCluster& cluster_;
  HostId host_;
  std::optional<Daemon> daemon_;
};

// QEMU, or the agent. Destroying it is a kill.
struct ClientProcess {
  ClientProcess(SimCluster& cluster, HostId host)
      : process(cluster.world, host),
        network(cluster.wires, process),
        client(process, network, cluster.map(),
               [this, &cluster] { client.OfferMap(cluster.map()); }) {}
  World::Process process;
  FakeNetwork network;
  ClusterClient client;
  std::unique_ptr<BlockDevice> device;
  TaskScope tasks;
};

Task<Status> FillAlone(Loop& loop, BlockDevice& own, PointDevice& parent, FillOptions options) {
  ARK_CO_ASSIGN(const auto plan, co_await FillPlan::Make(parent, options));
  ARK_CO_TRY(co_await FillFromParent(loop, own, parent, *plan));
  co_return plan->Outcome();
}

class Scenario {
 public:
  explicit Scenario(std::uint64_t seed) : cluster_(seed, {}) {
    for (const HostId host : {kFirstStoreHost, kFirstStoreHost + 1}) {
      point_.lanes[0].homes.push_back(stores_.emplace_back(cluster_, host).address());
    }
    WriteParent();
  }

  World& world() { return world_; }
  bool filled() const { return filled_; }
  int failed_fills() const { return failed_fills_; }

  // Returns with everything running again.
  void Storm(Duration time) {
    for (const BootTime end = world_.clock.Now() + time; world_.clock.Now() < end;) {
      Revive();
      world_.RunFor(world_.Between(0ms, world_.Chance(0.5) ? 5ms : 1500ms));
      Strike();
      world_.RunFor(world_.Between(0ms, world_.Chance(0.2) ? 5s : 50ms));
    }
    Revive();
  }

  // The same data is lost in every store.
  void DamageParent() {
    for (StoreHost& host : stores_) {
      const std::vector<std::string> names = host.folder->List().value();
      const std::string& table = *std::ranges::max_element(
          names, {}, [&](const std::string& name) { return host.folder->Contents(name).size(); });
      host.folder->FlipBit(table, host.folder->Contents(table).size() / 2);
    }
  }

  void StartFiller() {
    if (filler_) return;
    filler_.emplace(cluster_, kAgentHost);
    filler_->tasks.Spawn(Fill(*filler_));
  }

  // Without the stores, the chunk servers must hold exactly what the guest left.
  void Audit() {
    guest_.reset();
    for (StoreHost& host : stores_) host.Kill();
    Guest& next = *cluster_.Await(cluster_.NewWriter(volume_), "taking the volume").value();
    cluster_.Await(next.Fence(), "fencing");
    if (cluster_.AwaitWhole()) cluster_.Audit();
  }

 private:
  // Data, with holes of all sizes between.
  void WriteParent() {
    BatchBuilder batch;
    Stamp& head = point_.lanes[0].stamp;
    const WallTime now = world_.clock.WallNow();
    batch.Add({RecordKind::kBegin, head, now, 0, kSize});
    for (int i = 0; i < 30; ++i) {
      const ByteRange range = RandomRange(400);
      const DiskModel::ChangeId id = volume_.model.Begin(range, false);
      ++head.sequence;
      batch.Add({RecordKind::kWrite, head, now, range.offset, range.length},
                DiskModel::DataOf(id, range).bytes());
      volume_.model.Acknowledge(id);
    }
    const std::array batches{batch.Finish()};
    const VolumeFacts facts{kParent.cluster, kParent.volume, "parent", kSize, now};
    for (StoreHost& host : stores_) {
      ASSERT_OK(host.store().Open(facts, 0));
      ASSERT_OK(host.store().Append(kParent, 0, batches));
    }
  }

  ByteRange RandomRange(std::uint64_t sectors_max) {
    const std::uint64_t offset = world_.Below(kSize / kSectorBytes) * kSectorBytes;
    return {offset, std::min((1 + world_.Below(sectors_max)) * kSectorBytes, kSize - offset)};
  }

  void Revive() {
    for (Node& node : cluster_.nodes) node.Start();
    for (StoreHost& host : stores_) host.Start();
    StartFiller();
    if (guest_) return;
    volume_.granted =
        cluster_.Await(cluster_.control.AcquireWriter(volume_.id), "opening").value().value();
    guest_.emplace(cluster_, kGuestHost);
    guest_->tasks.Spawn(Boot(*guest_, volume_.granted));
  }

  void Strike() {
    const auto note = [this](const char* victim) {
      world_.Reached(fmt::format("{} killed {} the fill", victim, filled_ ? "after" : "during"));
    };
    switch (world_.Below(6)) {
      case 0:
        guest_.reset();
        return note("QEMU");
      case 1:
        filler_.reset();
        return note("the filler");
      case 2:
        stores_[world_.Below(stores_.size())].Kill();
        return note("a store");
      case 3:
        for (StoreHost& host : stores_) host.Kill();
        return note("every store");
      case 4:
        cluster_.nodes[world_.Below(cluster_.nodes.size())].Kill();
        return note("a chunk server");
      default:
        for (Node& node : cluster_.nodes) node.CutPower();
        return note("every chunk server");
    }
  }

  // Once the fill has said that it is done, the point may expire.
  Task<Result<PointDescriptor>> Locate() {
    if (filled_) co_return Error(ErrorCode::kNotFound, "the point has expired");
    co_return point_;
  }
  Task<bool> IsFilled() const { co_return filled_; }
  Task<Result<std::shared_ptr<BlockDevice>>> OpenParent(ClientProcess& by) {
    return OpenStoredParent(by.process, by.network, [this] { return Locate(); });
  }

  Task<> Fill(ClientProcess& agent) {
    while (!filled_) {
      const Status outcome = co_await TryToFill(agent);
      filled_ = outcome.has_value();
      if (outcome.Is(ErrorCode::kCorrupt)) ++failed_fills_;
      co_await agent.process.Sleep(500ms);
    }
  }

  Task<Status> TryToFill(ClientProcess& agent) {
    const PointOptions reading{.stall_limit = 3s};
    ARK_CO_ASSIGN(const auto parent,
                  co_await OpenPoint(agent.process, agent.network, point_, reading));
    const BackendOptions as_reader{.volume = volume_.id,
                                   .size = kSize,
                                   .has_parent = true,
                                   .guest = false,
                                   .stall_limit = 30s};
    const auto own = OpenChunkVolume(agent.client, as_reader);
    const FillOptions options{.parent_size = kSize, .bytes_per_second = kMiB};
    co_return co_await FillAlone(agent.process, *own, *parent, options);
  }

  Task<> Boot(ClientProcess& qemu, WriterEpoch epoch) {
    Check(co_await FenceOlderWriters(qemu.client, volume_.id, epoch, {}));
    volume_.model.CloseAll();
    qemu.device = OpenChunkVolume(qemu.client, {volume_.id, kSize, epoch, !filled_});
    if (!filled_) {
      qemu.device = OpenRestoring(qemu.process, std::move(qemu.device),
                                  {.parent_size = kSize,
                                   .eager = true,
                                   .open_parent = [this, &qemu] { return OpenParent(qemu); },
                                   .is_filled = [this] { return IsFilled(); }});
    }
    for (int i = 0; i < 4; ++i) qemu.tasks.Spawn(Work(qemu, epoch));
  }

  Task<> Work(ClientProcess& qemu, WriterEpoch epoch) {
    for (;;) {
      const ByteRange range = RandomRange(world_.Chance(0.05) ? 300 : 12);
      if (world_.Chance(0.3)) {
        co_await Read(*qemu.device, range);
      } else {
        co_await Change(*qemu.device, range, {epoch, ++sequence_});
      }
      if (world_.Chance(0.4)) co_await qemu.process.Sleep(world_.Between(0ms, 1500ms));
    }
  }

  Task<> Read(BlockDevice& device, ByteRange range) {
    const Buffer data = Buffer::Allocate(range.length);
    MemorySink sink(range.offset, data.bytes());
    const DiskModel::ReadStart start = volume_.model.BeginRead();
    Check(co_await device.Read(range, sink));
    if (const auto wrong = volume_.model.CheckRead(start, range, data.bytes())) {
      world_.Violation(*wrong);
    }
  }

  Task<> Change(BlockDevice& device, ByteRange range, Stamp stamp) {
    const bool zeros = world_.Chance(0.3);
    const DiskModel::ChangeId id = volume_.model.Begin(range, zeros);
    const Task<Status> change =
        zeros ? device.Zero(range, stamp)
              : device.Write(range.offset, DiskModel::DataOf(id, range), stamp);
    Check(co_await change);
    volume_.model.Acknowledge(id);
    if (!filled_) world_.Reached("a change acknowledged during the fill");
  }

  void Check(const Status& outcome) {
    if (!outcome) world_.Violation("the guest got an error: " + outcome.error().message());
  }

  SimCluster cluster_;
  World& world_ = cluster_.world;
  VolumeTruth& volume_ = *cluster_.Await(cluster_.CreateVolume(kSize), "creating").value();
  PointDescriptor point_{kParent.cluster, kParent.volume,         "parent", {},
                         kSize,           {{{WriterEpoch(1), 0}}}};
  std::deque<StoreHost> stores_;
  bool filled_ = false;  // The manager's record.
  int failed_fills_ = 0;
  std::uint64_t sequence_ = 0;
  std::optional<ClientProcess> filler_;
  std::optional<ClientProcess> guest_;
};

TEST(RestoreStorm, WhoeverDiesAndWheneverTheRestoredVolumeIsExact) {
  std::map<std::string, std::uint64_t> reached;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    Scenario scenario(seed);
    scenario.Storm(20s);
    const bool filled = scenario.world().RunUntil(300s, [&] { return scenario.filled(); });
    scenario.Audit();
    ASSERT_EQ(scenario.world().violation, "") << "seed " << seed;
    ASSERT_TRUE(filled) << "seed " << seed;
    for (const auto& [what, times] : scenario.world().reached) reached[what] += times;
  }
  for (const std::string victim :
       {"QEMU", "the filler", "a store", "every store", "a chunk server", "every chunk server"}) {
    EXPECT_GE(reached[victim + " killed during the fill"], 10U) << victim;
    EXPECT_GE(reached[victim + " killed after the fill"], 1U) << victim;
  }
  EXPECT_GE(reached["a change acknowledged during the fill"], 500U);
}

TEST(RestoreStorm, AFillThatCannotReadItsPointNeverReportsSuccess) {
  int failed = 0;
  for (std::uint64_t seed = 0; seed < 5; ++seed) {
    Scenario scenario(seed);
    scenario.DamageParent();
    scenario.StartFiller();
    // The damage may lie in a write that a later one hides.
    if (scenario.world().RunUntil(30s, [&] { return scenario.filled(); })) {
      scenario.Audit();
    } else {
      EXPECT_GT(scenario.failed_fills(), 0);
      ++failed;
    }
    ASSERT_EQ(scenario.world().violation, "") << "seed " << seed;
  }
  EXPECT_GT(failed, 0);
}

// A guest reads one volume while another is filled, on devices that are slow for as long as they
// are being written.
class Neighbours {
 public:
  static constexpr std::uint64_t kFillBytes = 16 * kMiB;

  explicit Neighbours(std::uint64_t seed) : cluster_(seed, {.disk_bytes = 64 * kMiB}) {
    const WallTime now = cluster_.world.clock.WallNow();
    const VolumeFacts facts{kParent.cluster, kParent.volume, "parent", kFillBytes, now};
    const std::vector<std::byte> data(kMiB, std::byte{1});
    Stamp& head = point_.lanes[0].stamp;
    ARK_CHECK(store_.store().Open(facts, 0));
    BatchBuilder batch;
    batch.Add({RecordKind::kBegin, head, now, 0, kFillBytes});
    for (std::uint64_t at = 0; at < kFillBytes; at += kMiB) {
      ++head.sequence;
      batch.Add({RecordKind::kWrite, head, now, at, kMiB}, data);
      ARK_CHECK(store_.store().Append(kParent, at / kMiB, std::array{batch.Finish()}));
    }
    point_.lanes[0].homes.push_back(store_.address());
  }

  // The share of the guest's reads that the fill made slow. `as_writer` evades the guard, as
  // copy-on-read does.
  double SlowShareDuringFill(bool as_writer) {
    VolumeTruth& used = *cluster_.Await(cluster_.CreateVolume(kSize), "creating").value();
    VolumeTruth& restored = *cluster_.Await(cluster_.CreateVolume(kFillBytes), "creating").value();
    Guest& guest = *cluster_.Await(cluster_.NewWriter(used), "opening").value();
    EXPECT_OK(cluster_.Await(guest.Fence(), "fencing").value());
    EXPECT_OK(cluster_.Await(guest.Write({0, kSize}), "writing").value());
    BackendOptions target{
        .volume = restored.id, .size = kFillBytes, .has_parent = true, .guest = false};
    if (as_writer) {
      target.writer =
          cluster_.Await(cluster_.control.AcquireWriter(restored.id), "opening").value().value();
    }
    const Task<> reading = ReadOnAndOn(guest);
    cluster_.world.RunFor(3s);

    ClientProcess agent(cluster_, kAgentHost);
    for (Node& node : cluster_.nodes) agent.tasks.Spawn(SlowDownWhileWritten(agent.process, node));
    reads_ = slow_reads_ = 0;
    EXPECT_OK(cluster_.Await(Fill(agent, target), "filling").value());
    EXPECT_EQ(cluster_.world.violation, "");
    return static_cast<double>(slow_reads_) / reads_;
  }

 private:
  static constexpr Duration kBusyDelay = 3ms;

  Task<Status> Fill(ClientProcess& agent, BackendOptions target) {
    ARK_CO_ASSIGN(const auto parent, co_await OpenPoint(agent.process, agent.network, point_));
    const auto own = OpenChunkVolume(agent.client, target);
    const FillOptions options{.parent_size = kFillBytes};
    co_return co_await FillAlone(agent.process, *own, *parent, options);
  }

  Task<> ReadOnAndOn(Guest& guest) {
    for (;; ++reads_) {
      const ByteRange block{cluster_.world.Below(kSize / kBlockBytes) * kBlockBytes, kBlockBytes};
      const BootTime began = guest.process.Now();
      const Status read = co_await guest.Read(block);
      EXPECT_OK(read);
      if (guest.process.Now() - began >= kBusyDelay) ++slow_reads_;
    }
  }

  static Task<> SlowDownWhileWritten(Loop& loop, Node& node) {
    const FakeMedium::Behaviour idle = node.medium.behaviour();
    for (std::uint64_t written = node.medium.counts().written_bytes;;) {
      const std::uint64_t before = std::exchange(written, node.medium.counts().written_bytes);
      const bool busy = written - before >= 64 * kKiB;
      node.medium.behaviour() =
          busy ? FakeMedium::Behaviour{.delay_min = kBusyDelay, .delay_max = 2 * kBusyDelay} : idle;
      co_await loop.Sleep(busy ? 2 * kBusyDelay : Duration(200us));
    }
  }

  SimCluster cluster_;
  StoreHost store_{cluster_, kFirstStoreHost};
  PointDescriptor point_{kParent.cluster, kParent.volume,         "parent", {},
                         kFillBytes,      {{{WriterEpoch(1), 0}}}};
  int reads_ = 0;
  int slow_reads_ = 0;
};

TEST(RestorePace, TheFillYieldsToAGuestThatItSlowsDown) {
  for (std::uint64_t seed = 0; seed < 2; ++seed) {
    const double unguarded = Neighbours(seed).SlowShareDuringFill(true);
    const double guarded = Neighbours(seed).SlowShareDuringFill(false);
    EXPECT_GT(unguarded, 0.15) << "seed " << seed;
    EXPECT_LT(guarded, 0.03) << "seed " << seed;
  }
}

}  // namespace
}  // namespace ark
