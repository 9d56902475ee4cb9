#pragma once

#include <memory>
#include <random>

#include "chunk-server/engine/engine.h"
#include "chunk-server/engine/layout.h"
#include "tests/sim/fake_clock.h"
#include "tests/sim/fake_disk.h"

namespace ark {

// Blocks whose contents follow from `tag`, and differ from each other.
inline Blocks DataOf(std::uint64_t tag, std::uint32_t count = 1) {
  const Buffer data = Buffer::Allocate(count * kBlockBytes);
  std::uint64_t word = tag * 0x9e3779b97f4a7c15;
  for (std::uint64_t& slot : data.As<std::uint64_t>()) slot = ++word;
  return Blocks::OfData(data);
}

inline ShardKey KeyOf(std::uint64_t index) { return {MakeVolumeId(PoolId(1), 1), index}; }

inline Mutation WriteOf(ShardKey key, std::uint32_t first, std::uint32_t count, std::uint64_t tag) {
  return {.key = key,
          .version = {GroupEpoch(1), tag},
          .stamp = {WriterEpoch(2), tag},
          .first_block = first,
          .block_count = count,
          .blocks = DataOf(tag, count)};
}

// An engine on a simulated disk, and the means to kill it.
struct Rig {
  explicit Rig(std::uint64_t seed = 1, std::uint64_t bytes = 8 * kMiB)
      : medium(seed, bytes), geometry(*engine::Geometry::For(bytes)) {
    ARK_CHECK(Format().has_value() && Open().has_value());
  }

  template <typename T>
  T Await(Task<T> task) {
    return clock.BlockOn(loop, std::move(task));
  }
  void Idle() {
    while (clock.Step(loop)) {
    }
  }
  void Crash() {
    engine.reset();
    disk = std::make_unique<FakeDisk>(loop, medium);
  }
  void CutPower() {
    medium.CutPower();
    Crash();
  }
  Status Format() {
    Crash();
    return Await(Engine::Format(loop, *disk));
  }
  Status Open() {
    Crash();
    ARK_ASSIGN(engine, Await(Engine::Open(loop, *disk)));
    return {};
  }

  FakeClock clock;
  Loop loop{clock};
  FakeMedium medium;
  engine::Geometry geometry;
  std::unique_ptr<FakeDisk> disk;
  std::unique_ptr<Engine> engine;
};

}  // namespace ark
