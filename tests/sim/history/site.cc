#include "tests/sim/history/site.h"

#include <algorithm>
#include <filesystem>

#include "ark-store/encryption.h"

namespace ark {
namespace {

constexpr Duration kCallLimit = 10s;
// An agent notices a step of the clock within its pulse, and dates it to the pulse before.
constexpr Duration kStepDoubt = 1100ms;

}  // namespace

struct Site::Guest {
  Guest(Site& site, std::size_t index)
      : epoch(site.volume(index).TakeEpoch()),
        device(site.volume(index).Open(site.volume(index).facts.size)),
        tee(site.world.loop, *device,
            {.epoch = epoch,
             .backlog_bytes_max = site.options.ring_bytes,
             .ring_doorbell = [&site, index] {
               const std::size_t host = site.disks_[index].host;
               Protector* protector = site.ProtectorOf(index, host);
               if (protector != nullptr && site.AgentRuns(host)) protector->Doorbell();
             }}) {}

  WriterEpoch epoch;
  std::unique_ptr<BlockDevice> device;
  Tee tee;
  std::optional<RingMemory> ring;
  bool resizing = false;
  TaskScope changes;
};

// One agent's care of one volume.
class Site::Steward final : private Surroundings {
 public:
  Steward(Site& site, std::size_t index, std::size_t host, Loop& loop, WallClock& wall,
          FeedBudget& budget)
      : site_(site),
        disk_(site.disks_[index]),
        host_(host),
        loop_(loop),
        protector_(loop, wall, budget, *this, site.options.lanes) {
    std::vector<LaneHome> homes;
    for (std::uint32_t lane = 0; lane < site.options.lanes; ++lane) {
      for (const std::uint32_t store : {lane, lane + 1}) {
        homes.push_back({lane, StoreId(static_cast<std::uint32_t>(store % site.stores.size()))});
      }
    }
    protector_.SetHomes(homes);
  }
  Protector& protector() { return protector_; }

 private:
  Task<> Delay() { return loop_.Sleep(site_.world.Between(100us, 5ms)); }

  Task<Result<StreamPosition>> OpenHistory(LaneHome home) override {
    return site_.CallStore(loop_, home.store, [home, facts = disk_.volume.facts](Store& store) {
      return store.Open(facts, home.lane);
    });
  }

  Task<Result<StreamPosition>> Append(LaneHome home, std::uint64_t serial,
                                      std::vector<SharedBatch> batches) override {
    std::vector<std::string> copies;
    copies.reserve(batches.size());
    for (const SharedBatch& batch : batches) copies.push_back(*batch);
    const HistoryKey key{disk_.volume.facts.cluster, disk_.volume.facts.volume, home.lane};
    return site_.CallStore(loop_, home.store, [key, serial, copies](Store& store) {
      return store.Append(key, serial, copies);
    });
  }

  std::unique_ptr<BlockDevice> OpenDisk(std::uint64_t size) override {
    return disk_.volume.Open(size);
  }

  Task<Result<std::vector<ByteRange>>> AskWriter(Stamp since) override {
    co_await Delay();
    if (!disk_.guest || disk_.host != host_ || disk_.guest->epoch != since.epoch) {
      site_.world.Reached("a catch-up went by the shards' stamps");
      co_return Error(ErrorCode::kNotFound, "the writer is not attached");
    }
    site_.world.Reached("a catch-up asked the writer");
    auto changes = disk_.guest->tee.ChangesAfter(since.sequence);
    co_await Delay();
    co_return changes;
  }

  Task<Result<WriterEpoch>> NewestEpoch() override {
    co_await Delay();
    const WriterEpoch epoch = disk_.volume.facts.writer_epoch;
    co_await Delay();
    co_return epoch;
  }

  Task<Result<Fenced>> FenceDeadWriter() override {
    co_await Delay();
    if (disk_.guest) co_return Error(ErrorCode::kBusy, "its writer is alive");
    if (std::exchange(disk_.held, false)) disk_.volume.TakeEpoch();
    const Fenced fenced{disk_.volume.facts.writer_epoch, disk_.volume.facts.size};
    co_await Delay();
    co_return fenced;
  }

  Site& site_;
  Disk& disk_;
  std::size_t host_;
  Loop& loop_;
  Protector protector_;
};

struct Site::Agent {
  Agent(Site& site, std::size_t host)
      : loop(site.world, static_cast<HostId>(host)),
        wall(site.world.clock, host + 1),
        budget{.spool_folder = std::filesystem::temp_directory_path(),
               .memory_bytes_max = site.options.memory_bytes,
               .spool_bytes_max = site.options.spool_bytes} {}

  World::Process loop;
  WallClock wall;
  FeedBudget budget;
  std::map<std::size_t, Steward> stewards;
};

Site::Disk::Disk(World& its_world, VolumeFacts facts) : volume(its_world, std::move(facts)) {}
Site::Disk::~Disk() = default;

Site::Site(std::uint64_t seed, SiteOptions its_options)
    : world(seed),
      options(std::move(its_options)),
      stores(options.stores),
      agents_(kHosts),
      power_cuts_(seed),
      pulse_(world.loop, [this] { Pulse(); }) {
  StepClock({});
  for (std::size_t i = 0; i < options.volumes; ++i) {
    disks_.emplace_back(world, VolumeFacts{.cluster = ClusterId(7),
                                           .volume = VolumeId(i + 1),
                                           .name = "disk" + std::to_string(i),
                                           .size = kWindow.end(),
                                           .created = world.clock.WallNow(),
                                           .revision = 1,
                                           .policy = options.policy,
                                           .created_size = kWindow.end(),
                                           .lanes = options.lanes});
  }
  for (std::size_t i = 0; i < stores.size(); ++i) StartStore(i);
  for (std::size_t host = 0; host < kHosts; ++host) StartAgent(host);
  pulse_.Start(1s);
  world.RunFor(100ms);
}

Site::~Site() {
  for (std::size_t host = 0; host < kHosts; ++host) KillAgent(host);
}

template <typename Call>
Task<Result<StreamPosition>> Site::CallStore(Loop& loop, StoreId id, Call call) {
  const BootTime deadline = loop.Now() + kCallLimit;
  const SimStore& target = stores.at(id.value);
  co_await loop.Sleep(world.Between(100us, 10ms));
  while (target.frozen && loop.Now() < deadline) co_await loop.Sleep(50ms);
  if (target.frozen) co_return Error(ErrorCode::kTimedOut, "the store does not answer");
  if (target.store == nullptr) co_return Error(ErrorCode::kUnavailable, "the store is dead");
  Result<StreamPosition> reply = call(*target.store);
  if (reply.Is(ErrorCode::kNoSpace)) world.Reached("a store was full");
  co_await loop.Sleep(world.Between(100us, 10ms));
  if (!world.Chance(target.reply_loss)) co_return reply;
  world.Reached("a store's answer was lost");
  co_return Error(ErrorCode::kUnavailable, "the connection broke");
}

Protector* Site::ProtectorOf(std::size_t volume, std::size_t host) const {
  if (agents_[host] == nullptr) return nullptr;
  const auto found = agents_[host]->stewards.find(volume);
  return found == agents_[host]->stewards.end() ? nullptr : &found->second.protector();
}

void Site::Pulse() {
  pulse_.Start(1s);
  for (std::size_t host = 0; host < kHosts; ++host) {
    if (!AgentRuns(host)) continue;
    agents_[host]->wall.Sample();
    Follow(host);
    if (agents_[host]->budget.spool_bytes > 0) world.Reached("a spool was used");
    for (auto& [index, steward] : agents_[host]->stewards) {
      if (HasGuest(index) && disks_[index].host == host) steward.protector().Tick();
    }
  }
  for (std::size_t i = 0; i < stores.size(); ++i) {
    if (stores[i].store == nullptr || stores[i].frozen) continue;
    stores[i].store->Tick();
    while (stores[i].store->MergeStep()) world.Reached("a store merged");
    if (stores[i].folder->failing()) {
      world.Reached("a store died while writing");
      KillStore(i, world.Chance(0.5));
    }
  }
}

void Site::Follow(std::size_t host) {
  if (!AgentRuns(host)) return;
  Agent& agent = *agents_[host];
  for (std::size_t index = 0; index < disks_.size(); ++index) {
    const Disk& disk = disks_[index];
    const bool ours = disk.host == host;
    if (ours && disk.protect) {
      agent.stewards.try_emplace(index, *this, index, host, agent.loop, agent.wall, agent.budget);
    }
    Protector* protector = ProtectorOf(index, host);
    if (protector == nullptr) continue;
    protector->NoteEpoch(disk.volume.facts.writer_epoch);
    if (!ours && !protector->sending()) {
      agent.stewards.erase(index);
    } else if (ours && disk.guest && !disk.guest->tee.has_ring()) {
      Connect(index);
    }
  }
}

void Site::Connect(std::size_t volume) {
  Guest& guest = *disks_[volume].guest;
  const Fd file = *RingMemory::Create(options.ring_bytes);
  ProtectorOf(volume, disks_[volume].host)->Attach(guest.epoch, *RingMemory::Map(file), false);
  guest.ring = *RingMemory::Map(file);
  guest.tee.AttachRing(*RingMemory::Map(file));
}

RingMemory& Site::RingOf(std::size_t volume) { return *disks_[volume].guest->ring; }

void Site::StartGuest(std::size_t volume, std::size_t host) {
  Disk& disk = disks_[volume];
  if (std::exchange(disk.host, host) != host) world.Reached("a guest changed hosts");
  disk.held = true;
  disk.guest = std::make_unique<Guest>(*this, volume);
  disk.guest->tee.SetProtected(disk.protect);
  Follow(host);
}

void Site::KillGuest(std::size_t volume) {
  Disk& disk = disks_[volume];
  if (disk.guest == nullptr) return;
  // The agent looks first: cancelling the changes would touch the ring, as a dead process cannot.
  Protector* protector = ProtectorOf(volume, disk.host);
  if (protector != nullptr && protector->Detach(true)) disk.held = false;
  disk.guest.reset();
}

void Site::StopGuest(std::size_t volume) {
  AwaitGuest(volume);
  Disk& disk = disks_[volume];
  const Task<> drained = disk.guest->tee.AwaitRoom(1s);
  world.RunUntil(2s, [&] { return !drained.running(); });
  if (Protector* protector = ProtectorOf(volume, disk.host); AgentRuns(disk.host) && protector) {
    const Task<> closed = protector->Close(3s);
    world.RunUntil(4s, [&] { return !closed.running(); });
    disk.held = false;
  }
  KillGuest(volume);
}

std::optional<std::uint64_t> Site::WritableSize(std::size_t volume) const {
  const auto& guest = disks_[volume].guest;
  if (guest == nullptr || guest->resizing) return std::nullopt;
  return guest->device->size();
}

void Site::AwaitGuest(std::size_t volume) {
  ARK_CHECK(world.RunUntil(60s, [&] { return disks_[volume].guest->changes.empty(); }));
}

void Site::Write(std::size_t volume, std::size_t first_sector, std::size_t sectors, bool zero) {
  const ByteRange range{kWindow.offset + first_sector * kSectorBytes, sectors * kSectorBytes};
  const std::uint64_t value = zero ? 0 : disks_[volume].volume.changes.size();
  disks_[volume].guest->changes.Spawn(Change(volume, {.range = range, .value = value}));
}

void Site::Resize(std::size_t volume, std::uint64_t size) {
  Guest& guest = *disks_[volume].guest;
  if (!guest.changes.empty()) return;
  const std::uint64_t old_size = guest.device->size();
  guest.changes.Spawn(
      Change(volume, {.range = {size, old_size - std::min(size, old_size)}, .size = size}));
}

Task<> Site::Change(std::size_t volume, SimVolume::Change change) {
  SimVolume& disk = disks_[volume].volume;
  Guest& guest = *disks_[volume].guest;
  change.submitted = world.clock.Now();
  const std::size_t number = disk.changes.size();
  disk.changes.push_back(change);
  Task<Status> running;
  if (change.size) {
    guest.resizing = true;
    // NOLINTNEXTLINE(cppcoreguidelines-avoid-capturing-lambda-coroutines): it never suspends.
    running = guest.tee.Resize(*change.size, [&disk](std::uint64_t size) -> Task<Status> {
      disk.facts.size = size;
      ++disk.facts.revision;
      co_return Status();
    });
  } else if (change.value == 0) {
    running = guest.tee.Zero(change.range);
  } else {
    const Buffer data = Buffer::Allocate(change.range.length);
    std::ranges::fill(data.As<std::uint64_t>(), change.value);
    running = guest.tee.Write(change.range.offset, data);
  }
  const Status outcome = co_await running;
  if (outcome) disk.changes[number].acknowledged = world.clock.Now();
  if (change.size) guest.resizing = false;
}

bool Site::AgentRuns(std::size_t host) const {
  return agents_[host] != nullptr && !agents_[host]->loop.frozen;
}

void Site::StartAgent(std::size_t host) {
  if (agents_[host] == nullptr) agents_[host] = std::make_unique<Agent>(*this, host);
  FreezeAgent(host, false);
}

void Site::KillAgent(std::size_t host) {
  agents_[host].reset();
  for (Disk& disk : disks_) {
    if (disk.guest && disk.host == host) disk.guest->tee.AbandonRing();
  }
}

void Site::FreezeAgent(std::size_t host, bool frozen) {
  if (agents_[host] == nullptr) return;
  agents_[host]->loop.frozen = frozen;
  if (frozen) return;
  Follow(host);
  for (auto& [index, steward] : agents_[host]->stewards) steward.protector().Doorbell();
}

void Site::SetProtected(std::size_t volume, bool protect) {
  Disk& disk = disks_[volume];
  disk.protect = protect;
  if (disk.guest) disk.guest->tee.SetProtected(protect);
  for (std::size_t host = 0; host < kHosts; ++host) {
    if (!protect && agents_[host]) agents_[host]->stewards.erase(volume);
    Follow(host);
  }
}

ProtectionReport Site::Sync(std::size_t volume, Duration limit) {
  Protector* protector = ProtectorOf(volume, disks_[volume].host);
  if (protector == nullptr || !AgentRuns(disks_[volume].host)) return {.reason = "no agent"};
  Task<ProtectionReport> sync = protector->Sync(SyncMode::kDurable, limit);
  ARK_CHECK(world.RunUntil(limit + 1s, [&] { return !sync.running(); }));
  return sync.Take();
}

std::uint64_t Site::spooled_bytes() const { return agents_[0]->budget.spool_bytes; }

void Site::StartStore(std::size_t index) {
  SimStore& one = stores[index];
  one.frozen = false;
  if (one.store != nullptr) return;
  one.folder->Revive();
  std::shared_ptr<Folder> folder = one.folder;
  if (options.encrypted) folder = EncryptFolder(folder, StoreKey{{1, 2, 3}});
  one.store = *Store::Load({.folder = folder, .clock = &world.clock, .segment_bytes = 8 * kKiB});
  one.store->set_data_address(std::to_string(index));
}

void Site::KillStore(std::size_t index, bool cut_power) {
  stores[index].store.reset();
  if (cut_power) stores[index].folder->CutPower(power_cuts_);
}

void Site::StepClock(Duration step) {
  world.clock.StepWall(step);
  const BootTime now = world.clock.Now();
  eras_.push_back({now, world.clock.WallNow().time_since_epoch() - now.time_since_epoch()});
}

std::vector<BootTime> Site::MomentsOf(WallTime time) const {
  std::vector<BootTime> moments;
  for (std::size_t i = 0; i < eras_.size(); ++i) {
    const BootTime moment(time.time_since_epoch() - eras_[i].offset);
    const BootTime ends = i + 1 < eras_.size() ? eras_[i + 1].begins : world.clock.Now();
    if (moment >= eras_[i].begins - kStepDoubt && moment <= ends) moments.push_back(moment);
    // The clock passed over these times in an instant.
    const bool skipped =
        i > 0 && moment < eras_[i].begins &&
        time.time_since_epoch() - eras_[i - 1].offset > eras_[i].begins.time_since_epoch();
    if (skipped) moments.push_back(eras_[i].begins);
  }
  return moments;
}

std::vector<WallTime> Site::TimesOf(BootTime moment) const {
  std::vector<WallTime> times;
  for (std::size_t i = 0; i < eras_.size(); ++i) {
    if (moment >= eras_[i].begins - kStepDoubt &&
        (i + 1 == eras_.size() || moment <= eras_[i + 1].begins)) {
      times.emplace_back(moment.time_since_epoch() + eras_[i].offset);
    }
  }
  return times;
}

HistoryClient Site::Client() const {
  std::vector<std::shared_ptr<StoreApi>> running;
  for (const SimStore& one : stores) {
    if (one.store != nullptr && !one.frozen) running.push_back(one.store);
  }
  return HistoryClient(running);
}

Result<PointDescriptor> Site::Resolve(std::size_t volume, WallTime time) const {
  const std::string& name = disks_[volume].volume.facts.name;
  return Client().Resolve({.volume = name, .kind = PointName::Kind::kTime, .time = time}, {});
}

Result<DiskState> Site::Read(const Result<PointDescriptor>& point) {
  if (!point) return point.error();
  DiskState state{.size = point->size};
  for (const std::uint64_t offset : {kWindow.offset, kLaneStripeBytes}) {
    const ByteRange half{offset, kWindow.length / 2};
    const std::uint32_t lane = LaneOf(offset, point->lanes.size());
    std::optional<DiskState> first;
    for (const std::string& home : point->lanes[lane].homes) {
      ARK_ASSIGN(const auto reader, stores.at(std::stoul(home))
                                        .store->OpenPoint({point->cluster, point->volume, lane},
                                                          point->lanes[lane].stamp));
      ARK_ASSIGN(const Blocks blocks, reader->Read(half));
      const Buffer bytes = Buffer::Allocate(half.length);
      MemorySink sink(offset, bytes.bytes());
      ARK_TRY(DeliverBlocks(blocks, half, sink));
      for (std::size_t i = 0; i < kWindowSectors / 2; ++i) {
        const auto words = bytes.Slice(i * kSectorBytes, kSectorBytes).As<std::uint64_t>();
        if (std::ranges::count(words, words[0]) != std::ssize(words)) {
          return Error(ErrorCode::kCorrupt, "a sector is torn");
        }
        state.sectors.at(SectorsOf(half).first + i) = words[0];
      }
      if (first.value_or(state) != state) return Error(ErrorCode::kCorrupt, "the homes disagree");
      first = state;
    }
  }
  return state;
}

}  // namespace ark
