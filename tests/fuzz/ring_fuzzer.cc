// The memory that a QEMU shares with the agent: the ring, and the meter.

#include "agent/history/intake.h"
#include "base/copy.h"
#include "proto/agent/meter.h"
#include "proto/history/point.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/sim/fake_clock.h"

namespace ark::fuzz {
namespace {

// Small, and no multiple of a record, so that records and payloads wrap around its end.
constexpr std::uint64_t kCapacity = 4096;
constexpr std::uint32_t kLanes = 2;

// One part: what the writer does before the agent next looks.
struct Push {
  RingRecord record{};
  std::uint64_t head_error = 0;
  std::int64_t withheld_since_ns = 0;
  std::int32_t clock_step_ms = 0;
  std::uint32_t flush = 0;
};

// What the agent passes on is well formed, in order, and inside the volume.
void CheckFeed(const Feed& feed) {
  for (std::uint64_t number = feed.begin(); number < feed.end(); ++number) {
    const Feed::Entry& entry = feed.at(number);
    for (const Feed::Part& part : entry.parts) {
      const Batch batch = ParseBatch(AsBytes(*part.batch)).value();
      ARK_CHECK(CheckPayload(batch, AsBytes(*part.batch)).has_value());
      Stamp stamp = entry.from.stamp;
      std::uint64_t size = entry.from.size;
      for (const Record& record : batch.records) {
        if (record.kind != RecordKind::kClockStep) ++stamp.sequence;
        if (record.kind == RecordKind::kResize) size = record.length;
        ARK_CHECK(record.stamp == stamp);
        if (record.kind <= RecordKind::kZero) ARK_CHECK(record.offset + record.length <= size);
      }
      ARK_CHECK(stamp == entry.to.stamp && size == entry.to.size);
    }
  }
}

void Ring(Parts parts) {
  FakeClock clock;
  Loop loop(clock);
  WallClock wall(clock);
  FeedBudget budget;
  Feed feed(budget, kLanes);
  const Fd file = std::move(RingMemory::Create(kCapacity).value());
  const RingMemory shared = std::move(RingMemory::Map(file).value());
  Intake intake(loop, wall, feed, WriterEpoch(1), std::move(RingMemory::Map(file).value()),
                {.on_fed = [] {}, .paused = [] { return false; }});
  std::uint64_t head = 0;
  for (const Buffer& part : parts) {
    Bytes rest = part.bytes();
    const auto push = Take<Push>(rest);
    shared.CopyIn(head, BytesOf(push.record));
    head += sizeof push.record + push.record.payload_bytes() + push.head_error;
    shared.header().head = head;
    shared.header().withheld_since_ns = push.withheld_since_ns;
    clock.StepWall(push.clock_step_ms * 1ms);
    clock.Advance(50ms);
    intake.Wake();
    loop.RunDue();
    if (push.flush != 0) intake.Flush(clock.Now());
  }
  intake.Finish();
  CheckFeed(feed);
}

std::vector<Seed> RingSeeds() {
  Seed seed;
  const auto add = [&](RingKind kind, std::uint64_t offset, std::uint64_t length) {
    const Duration submitted = FakeClock().Now().time_since_epoch() + seed.size() * 50ms;
    seed.push_back(Pack(Push{{kind, 0, seed.size(), submitted.count(), offset, length}}));
  };
  add(RingKind::kStart, 0, kGiB);
  add(RingKind::kWrite, kLaneStripeBytes - 512, 1024);
  add(RingKind::kZero, 0, kMiB);
  add(RingKind::kResize, 0, kMiB);
  add(RingKind::kOverflowed, 0, kMiB);
  add(RingKind::kWrite, 0, 3072);
  add(RingKind::kFailed, 0, kMiB);
  return {seed};
}

// No total ever falls.
void Meter(Parts parts) {
  const Fd file = std::move(CreateMeter().value());
  const MeterMapping shared = std::move(MapMeter(file).value());
  MeterReader reader;
  std::uint64_t before = 0;
  for (const Buffer& part : parts) {
    CopyBytes(part.bytes().first(std::min(part.size(), sizeof(MeterPage))),
              reinterpret_cast<std::byte*>(shared.get()));
    if (auto page = MapMeter(file)) reader.Follow(std::move(*page));
    const MeterReader::Reading reading = reader.Read(BootTime(1000s));
    std::uint64_t requests = 0;
    for (const std::uint64_t count : reading.totals[0].requests) requests += count;
    ARK_CHECK(requests >= before && reading.longest_wait >= Duration());
    before = requests;
  }
}

std::vector<Seed> MeterSeeds() {
  const std::string page = Pack(MeterPage::kMagic, MeterPage::kVersion) + std::string(200, '\1');
  return {{page, page}};
}

}  // namespace

std::vector<Target> Targets() { return {{Ring, RingSeeds}, {Meter, MeterSeeds}}; }

}  // namespace ark::fuzz
