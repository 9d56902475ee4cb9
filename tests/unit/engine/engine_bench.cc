// Measures one engine on a file that it makes and deletes.
// docs/formats/device.md has the figures.

#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <functional>

#include "base/uring/uring_disk.h"
#include "chunk-server/daemon/device.h"
#include "chunk-server/daemon/padding_disk.h"
#include "tests/unit/engine/rig.h"

namespace ark {
namespace {

constexpr std::uint64_t kDeviceBytes = 256 * kMiB;
constexpr Duration kSlice = 300ms;
constexpr int kRounds = 5;

using Step = std::function<Task<>()>;
struct Row {
  std::string name;
  int depth;
  double blocks_per_step;
  Step step;
  std::vector<double> rates{};
};

Task<> Must(Task<Status> task) { ARK_CHECK((co_await task).has_value()); }

Task<> Repeat(Loop& loop, const Step& step, BootTime end, double& steps) {
  for (; loop.Now() < end; ++steps) co_await step();
}

// Prints the median of interleaved rounds.
void Race(Reactor& reactor, std::vector<Row> rows) {
  for (int round = 0; round < kRounds; ++round) {
    for (Row& row : rows) {
      const BootTime start = reactor.Now();
      double steps = 0;
      std::vector<Task<>> jobs(static_cast<std::size_t>(row.depth));
      for (Task<>& job : jobs) job = Repeat(reactor, row.step, start + kSlice, steps);
      for (Task<>& job : jobs) reactor.BlockOn(std::move(job));
      row.rates.push_back(steps / std::chrono::duration<double>(reactor.Now() - start).count());
    }
  }
  for (Row& row : rows) {
    std::ranges::sort(row.rates);
    const double rate = row.rates[kRounds / 2];
    fmt::print("{:36} {:8.1f} us {:9.0f} blocks/s {:7.0f} MiB/s\n", row.name,
               1e6 * row.depth / rate, rate * row.blocks_per_step,
               rate * row.blocks_per_step / 256);
  }
}

class Bench {
 public:
  Bench(const std::string& path, std::uint64_t bytes, bool prefill)
      : device_(Device::Claim({.path = path, .create_bytes = bytes, .prefill = prefill}).value()),
        disk_(*reactor_, device_.file(), device_.label().Share(0)) {
    unlink(path.c_str());
  }

  // Only the device traffic of each shape, for batches of 4 KiB writes on an aged device.
  void Shapes() {
    std::vector<Row> rows{{"one write and a sync", 1, 1, [this] { return Traffic(1, 0, 0); }}};
    for (const std::size_t count : {1UL, 16UL}) {
      const auto blocks = static_cast<double>(count);
      rows.push_back({fmt::format("(a) batches of {}", count), 1, blocks,
                      [this, count] { return Traffic(count, 2, 1); }});
      rows.push_back({fmt::format("(b) batches of {}", count), 1, blocks,
                      [this, count] { return LogThenFold(count); }});
    }
    Race(*reactor_, std::move(rows));
  }

  void Io() {
    Open(disk_, true);
    shards_ = engine_->capacity_bytes() / kMiB * 7 / 10;
    for (std::uint64_t i = 0; i < shards_; ++i) reactor_->BlockOn(Write(256));
    Race(*reactor_,
         {{"new: 1 MiB read, depth 4", 4, 256, [this] { return Read(256); }},
          {"new: 1 MiB write, depth 4", 4, 256, [this] { return Write(256); }},
          {"bare: 1 MiB write and sync, depth 4", 4, 256, [this] { return Bare(256); }}});
    for (std::uint64_t i = 0; i < 2 * shards_; ++i) {
      for (int j = 0; j < 255; ++j) (void)Write(1);
      reactor_->BlockOn(Write(1));
    }
    Race(*reactor_, {{"bare: 4 KiB write and sync", 1, 1, [this] { return Bare(1); }},
                     {"aged: 4 KiB write", 1, 1, [this] { return Write(1); }},
                     {"aged: 4 KiB write, depth 32", 32, 1, [this] { return Write(1); }},
                     {"aged: 4 KiB read", 1, 1, [this] { return Read(1); }},
                     {"aged: 4 KiB read, depth 32", 32, 1, [this] { return Read(1); }},
                     {"aged: 1 MiB read, depth 4", 4, 256, [this] { return Read(256); }}});
    Race(*reactor_, {{"aged: 1 MiB write, depth 4", 4, 256, [this] { return Write(256); }}});
  }

  // 4 KiB writes to a file that was only preallocated.
  void Fresh() {
    for (const bool padded : {false, true}) {
      const ByteRange half{Label::kHeadBytes + (padded ? disk_.size() / 2 : 0), disk_.size() / 2};
      UringDisk inner(*reactor_, device_.file(), half);
      const std::array unwritten{ByteRange{0, padded ? half.length : 0}};
      PaddingDisk disk(*reactor_, inner, unwritten);
      Open(disk, true);
      shards_ = 256;
      Race(*reactor_, {{padded ? "padded" : "not padded", 1, 1, [this] { return Write(1); }}});
      reactor_->BlockOn(Must(engine_->Quiesce()));
      engine_.reset();
    }
  }

  // Writes the log of 20 GiB and leaves out the data, which recovery does not read.
  void Restart() {
    LogOnlyDisk disk(disk_);
    Open(disk, true);
    for (const std::uint64_t gibibytes : {2UL, 20UL}) {
      shards_ = gibibytes * 1024;
      for (std::uint64_t i = 0; i < shards_; ++i) {
        (void)Write(256);
        if (i % 64 == 0) reactor_->BlockOn(Must(engine_->Drain()));
      }
      reactor_->BlockOn(Must(engine_->Quiesce()));
      const BootTime start = reactor_->Now();
      Open(disk, false);
      std::uint64_t pages = 0;
      std::ifstream("/proc/self/statm") >> pages >> pages;
      fmt::print("{} GiB: {} log blocks in {} ms, {} MiB resident\n", engine_->used_bytes() / kGiB,
                 engine_->counts().replayed_log_blocks, (reactor_->Now() - start) / 1ms,
                 pages / 256);
    }
    engine_.reset();
  }

 private:
  class LogOnlyDisk final : public Disk {
   public:
    explicit LogOnlyDisk(Disk& inner) : inner_(inner), geometry_(*engine::Geometry::For(size())) {}
    std::uint64_t size() const override { return inner_.size(); }
    Task<Status> Read(std::uint64_t offset, Buffer into) override {
      return inner_.Read(offset, std::move(into));
    }
    Task<Status> Write(std::uint64_t offset, std::span<const Buffer> parts) override {
      if (offset >= geometry_.DataOffset(0) && offset < size() - kBlockBytes) co_return Status();
      co_return co_await inner_.Write(offset, parts);
    }
    Task<Status> Sync() override { return inner_.Sync(); }

   private:
    Disk& inner_;
    engine::Geometry geometry_;
  };

  void Open(Disk& disk, bool format) {
    engine_.reset();
    if (format) reactor_->BlockOn(Must(Engine::Format(*reactor_, disk)));
    engine_ = reactor_->BlockOn(Engine::Open(*reactor_, disk)).value();
  }

  // Whole shards go in order, single blocks at random.
  ShardKey NextKey(std::uint32_t count) {
    return KeyOf((count == 1 ? random_() : next_++) % shards_);
  }
  std::uint32_t NextBlock(std::uint32_t count) { return count == 1 ? random_() % 256 : 0; }

  Task<> Write(std::uint32_t count) {
    const Blocks blocks{data_.infos.Slice(0, count * sizeof(BlockInfo)),
                        data_.data.Slice(0, count * kBlockBytes)};
    return Must(engine_->Apply({.key = NextKey(count),
                                .first_block = NextBlock(count),
                                .block_count = count,
                                .blocks = blocks}));
  }
  Task<> Read(std::uint32_t count) {
    ARK_CHECK((co_await engine_->Read(NextKey(count), NextBlock(count), count)).has_value());
  }

  // In the data area, where nothing checks what it overwrites.
  Task<> Put(std::uint64_t block, std::size_t count) {
    const Buffer data = data_.data.Slice(0, count * kBlockBytes);
    const std::uint64_t offset = 16 * kMiB + block * kBlockBytes % (kDeviceBytes - 32 * kMiB);
    return Must(disk_.Write(offset, {&data, 1}));
  }
  Task<> Bare(std::size_t count) {
    co_await Put(random_(), count);
    co_await Must(disk_.Sync());
  }
  // `count` blocks in scattered runs of `run`, and `logged` blocks of a log.
  Task<> Traffic(std::size_t count, std::size_t run, std::size_t logged) {
    std::vector<Task<>> writes;
    run = std::max<std::size_t>(run, 1);
    for (std::size_t i = 0; i < count; i += run)
      writes.push_back(Put(random_(), std::min(run, count)));
    if (logged > 0) writes.push_back(Put(std::exchange(next_, next_ + logged), logged));
    for (const Task<>& write : writes) co_await write;
    co_await Must(disk_.Sync());
  }
  // Each block is later written home, and so is a block of metadata for it.
  Task<> LogThenFold(std::size_t count) {
    co_await Traffic(0, 1, count + 1);
    unfolded_ += count;
    if (unfolded_ >= 128) co_await Traffic(2 * std::exchange(unfolded_, 0), 1, 0);
  }

  std::unique_ptr<UringReactor> reactor_ = UringReactor::Create().value();
  Device device_;
  UringDisk disk_;
  std::unique_ptr<Engine> engine_;
  std::mt19937_64 random_{std::random_device()()};
  Blocks data_ = DataOf(1, 256);
  std::uint64_t shards_ = 1;
  std::uint64_t next_ = 0;
  std::size_t unfolded_ = 0;
};

}  // namespace
}  // namespace ark

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const std::string mode = argc == 3 && access(argv[1], F_OK) != 0 ? argv[2] : "";
  if (mode == "shapes") {
    ark::Bench(argv[1], ark::kDeviceBytes, true).Shapes();
  } else if (mode == "io") {
    ark::Bench(argv[1], ark::kDeviceBytes, true).Io();
  } else if (mode == "fresh") {
    ark::Bench(argv[1], 4 * ark::kDeviceBytes, false).Fresh();
  } else if (mode == "restart") {
    ark::Bench(argv[1], 22 * ark::kGiB, false).Restart();
  } else {
    fmt::print(stderr, "usage: engine-bench NEW-FILE shapes|io|fresh|restart\n");
    return 2;
  }
  return 0;
}
