#include "tests/sim/history/sim_volume.h"

#include <algorithm>
#include <bitset>

namespace ark {

std::pair<std::size_t, std::size_t> SectorsOf(ByteRange range) {
  const auto index = [](std::uint64_t offset) {
    return (std::clamp(offset, kWindow.offset, kWindow.end()) - kWindow.offset) / kSectorBytes;
  };
  return {index(range.offset), index(range.end())};
}

struct SimVolume::Arrival {
  ByteRange range;
  std::uint64_t value;
  Stamp stamp;
  BootTime due;
  bool fails;
};

class SimVolume::Device final : public BlockDevice {
 public:
  Device(SimVolume& volume, std::uint64_t size) : volume_(volume), size_(size) {}

  std::uint64_t size() const override { return size_; }

  Task<Status> Read(ByteRange range, ReadSink& sink) override {
    World& world = volume_.world_;
    co_await world.loop.Sleep(world.Between(50us, 2ms));
    ARK_CHECK(range.offset >= kWindow.offset && range.end() <= size_);
    volume_.read_bytes += range.length;
    const auto [first, end] = SectorsOf(range);
    for (std::size_t i = first; i < end; ++i) {
      std::array<std::uint64_t, kSectorBytes / 8> words{};
      words.fill(volume_.sectors_.at(i));
      sink.OnData(kWindow.offset + i * kSectorBytes, BytesOf(words));
    }
    co_await world.loop.Sleep(world.Between(50us, 2ms) + volume_.reads_take);
    co_return Status();
  }

  Task<Status> Write(std::uint64_t offset, Buffer data, Stamp stamp) override {
    return volume_.Submit({offset, data.size()}, LoadAs<std::uint64_t>(data.bytes()), stamp);
  }
  Task<Status> Zero(ByteRange range, Stamp stamp) override {
    return volume_.Submit(range, 0, stamp);
  }
  Task<Status> Resize(std::uint64_t size, Stamp stamp) override {
    const ByteRange cut{size, size_ - std::min(size, size_)};
    if (cut.length > 0) ARK_CO_TRY(co_await volume_.Submit(cut, 0, stamp));
    size_ = size;
    co_return Status();
  }

  Task<Result<std::vector<ByteRange>>> ChangedSince(Stamp since) override {
    co_await volume_.world_.loop.Sleep(volume_.world_.Between(50us, 2ms));
    std::vector<ByteRange> ranges;
    constexpr std::uint64_t kShardBytes = kShardSectors * kSectorBytes;
    for (std::size_t shard = 0; shard < volume_.stamps_.size(); ++shard) {
      const std::uint64_t offset = kWindow.offset + shard * kShardBytes;
      if (volume_.stamps_.at(shard) <= since || offset >= size_) continue;
      ranges.push_back({offset, std::min(kShardBytes, size_ - offset)});
    }
    co_return ranges;
  }

  Task<Status> WriteIfAbsent(std::uint64_t /*offset*/, Blocks /*blocks*/) override {
    co_return Unneeded();
  }
  Task<Result<std::vector<Extent>>> BlockStatus(ByteRange /*range*/) override {
    co_return Unneeded();
  }
  Task<Result<std::uint64_t>> AllocatedBytes() override { co_return Unneeded(); }

 private:
  static Error Unneeded() { return {ErrorCode::kUnsupported, "a history never asks for this"}; }

  SimVolume& volume_;
  std::uint64_t size_;
};

SimVolume::SimVolume(World& world, VolumeFacts its_facts)
    : facts(std::move(its_facts)), world_(world) {
  changes.push_back({kWindow, 0, facts.size, world.clock.Now() - 1s, world.clock.Now() - 1s});
}

std::unique_ptr<BlockDevice> SimVolume::Open(std::uint64_t size) {
  return std::make_unique<Device>(*this, size);
}

WriterEpoch SimVolume::TakeEpoch() {
  ++facts.revision;
  return facts.writer_epoch = facts.writer_epoch.Next();
}

Task<Status> SimVolume::Submit(ByteRange range, std::uint64_t value, Stamp stamp) {
  Duration takes = std::exchange(next_change_takes, {});
  if (takes == Duration()) takes = world_.Between(50us, world_.Chance(0.05) ? 100ms : 3ms);
  BootTime due = world_.clock.Now() + takes;
  const auto [first, end] = SectorsOf(range);
  for (std::size_t i = first; i < end; ++i) due = std::max(due, busy_until_.at(i) + 1us);
  for (std::size_t i = first; i < end; ++i) busy_until_.at(i) = due;
  const bool fails = world_.Chance(failure_chance);
  const auto arrival = std::make_shared<Arrival>(Arrival{range, value, stamp, due, fails});
  landing_.Spawn(Land(arrival));
  co_await world_.loop.Sleep(due - world_.clock.Now() + world_.Between(50us, 1ms));
  if (!fails) co_return Status();
  world_.Reached("a write failed");
  co_return Error(ErrorCode::kIo, "the write failed");
}

Task<> SimVolume::Land(std::shared_ptr<Arrival> arrival) {
  co_await world_.loop.Sleep(arrival->due - world_.clock.Now());
  if (arrival->stamp.epoch < facts.writer_epoch) co_return;
  const auto [first, end] = SectorsOf(arrival->range);
  for (std::size_t i = first; i < end; ++i) {
    if (arrival->fails && world_.Chance(0.5)) continue;
    sectors_.at(i) = arrival->value;
    stamps_.at(i / kShardSectors) = std::max(stamps_.at(i / kShardSectors), arrival->stamp);
  }
}

bool SimVolume::CouldHaveBeen(const DiskState& state, BootTime moment) const {
  // Changes of one instant are a nanosecond apart in the history.
  constexpr Duration kSlack = 1us;
  constexpr std::size_t kSize = kWindowSectors;
  std::bitset<kWindowSectors + 1> explained;
  for (auto change = changes.rbegin(); change != changes.rend() && !explained.all(); ++change) {
    if (change->submitted > moment) continue;
    const bool certain = change->acknowledged < moment - kSlack;
    const auto judge = [&](std::size_t i, bool matches) {
      if (matches) explained.set(i);
      return explained[i] || !certain;
    };
    if (change->size && !judge(kSize, state.size == *change->size)) return false;
    const auto [first, end] = SectorsOf(change->range);
    for (std::size_t i = first; i < end; ++i) {
      if (!judge(i, state.sectors.at(i) == change->value)) return false;
    }
  }
  return explained.all();
}

}  // namespace ark
