// Random changes, reads and crashes, checked against a plain model.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <map>

#include "tests/support/results.h"
#include "tests/unit/engine/rig.h"

namespace ark {
namespace {

struct ModelShard {
  Version version;
  Stamp stamp;
  std::vector<BlockInfo> blocks;  // Without the absent ones at the end.
  friend bool operator==(const ModelShard&, const ModelShard&) = default;

  void Trim() {
    while (!blocks.empty() && blocks.back().state == BlockState::kAbsent) blocks.pop_back();
  }
};
using Model = std::map<ShardKey, ModelShard>;

struct Change {
  Mutation mutation;
  bool remove = false;
  Task<Status> task;

  void ApplyTo(Model& model) const {
    if (remove) {
      model.erase(mutation.key);
      return;
    }
    ModelShard& shard = model[mutation.key];
    shard.version = mutation.version;
    shard.stamp = mutation.stamp;
    shard.blocks.resize(
        std::max<std::size_t>(shard.blocks.size(), mutation.first_block + mutation.block_count));
    const auto first = shard.blocks.begin() + mutation.first_block;
    std::fill_n(first, mutation.block_count, BlockInfo{.state = mutation.fill});
    std::ranges::copy(mutation.blocks.info(), first);
    shard.Trim();
  }
};

struct PendingRead {
  std::vector<BlockInfo> expected;
  Task<Result<Blocks>> task;
};

// What a seed stresses.
struct Profile {
  std::uint64_t shards;
  std::uint32_t shard_blocks;
  std::uint32_t write_blocks_max;
  std::size_t depth;
  std::uint64_t write_percent;
  std::uint64_t steps;
  std::uint64_t disk_bytes = 8 * kMiB;
};
constexpr std::array kProfiles = {
    Profile{4, 256, 4, 4, 80, 150},     // Overwrites.
    Profile{12, 256, 256, 12, 90, 30},  // A full disk.
    Profile{40, 700, 20, 30, 70, 150},  // Everything.
    Profile{1500, 64, 1, 600, 5, 900},  // A full log.
    Profile{900, 64, 1, 1, 10, 900},    // A full log, and much padding.
    Profile{3, 8192, 100, 8, 50, 40},   // The largest shards.
};

class Trial {
 public:
  explicit Trial(std::uint64_t seed) : Trial(seed, kProfiles[seed % kProfiles.size()]) {}
  Trial(std::uint64_t seed, const Profile& profile)
      : random_(seed), profile_(profile), rig_(seed, profile.disk_bytes) {}

  FakeMedium& medium() { return rig_.medium; }

  // False, with the reason in complaint(), at the first broken promise.
  bool Run(EngineCounts& total) {
    for (int life = 0; life < 5 && complaint_.empty(); ++life) {
      if (Below(8) == 0)
        (Below(2) == 0 ? medium().behaviour().write_error : medium().behaviour().sync_error) = 0.02;
      for (std::uint64_t step = Below(2 * profile_.steps); step > 0 && !failed_; --step) Step();
      AddTo(total, rig_.engine->counts());
      CrashAndRecover();
    }
    return complaint_.empty();
  }
  const std::string& complaint() const { return complaint_; }

 private:
  static void AddTo(EngineCounts& total, const EngineCounts& counts) {
    using Numbers = std::array<std::uint64_t, sizeof(EngineCounts) / sizeof(std::uint64_t)>;
    auto sum = std::bit_cast<Numbers>(total);
    std::ranges::transform(sum, std::bit_cast<Numbers>(counts), sum.begin(), std::plus());
    total = std::bit_cast<EngineCounts>(sum);
  }
  std::uint32_t Below(std::uint64_t limit) { return static_cast<std::uint32_t>(random_() % limit); }
  void Require(bool condition, const std::string& complaint) {
    if (!condition && complaint_.empty()) complaint_ = complaint;
  }
  ShardKey AnyKey() {
    const std::uint64_t shard = Below(profile_.shards);
    return {MakeVolumeId(PoolId(1), 1 + shard % 3), shard / 3};
  }

  Mutation AnyMutation() {
    const std::uint32_t first = Below(profile_.shard_blocks);
    const std::uint32_t room = profile_.shard_blocks - first;
    if (Below(100) >= profile_.write_percent) {
      return {.key = AnyKey(),
              .version = {GroupEpoch(1), ++tag_},
              .first_block = first,
              .block_count = Below(room + 1),
              .fill = Below(3) == 0 ? BlockState::kAbsent : BlockState::kZero};
    }
    Mutation write =
        WriteOf(AnyKey(), first, 1 + Below(std::min(room, profile_.write_blocks_max)), ++tag_);
    if (Below(4) == 0) {
      Blocks& blocks = write.blocks;
      std::size_t kept = 0;
      const Buffer data = Buffer::Allocate(blocks.data.size());
      for (std::size_t i = 0; i < write.block_count; ++i) {
        if (const auto state = static_cast<BlockState>(Below(3)); state != BlockState::kData) {
          blocks.info()[i] = {.state = state};
        } else {
          std::memcpy(data.data() + kBlockBytes * kept++, blocks.data.data() + kBlockBytes * i,
                      kBlockBytes);
        }
      }
      blocks.data = data.Slice(0, kept * kBlockBytes);
    }
    return write;
  }

  void StartChange() {
    Change change{.mutation = AnyMutation(), .remove = Below(30) == 0};
    change.task = change.remove ? rig_.engine->Remove(change.mutation.key)
                                : rig_.engine->Apply(change.mutation);
    if (!change.task.running()) {
      const Status status = change.task.Take();
      Require(change.remove || !status, "a change was durable at once");
      return;
    }
    change.ApplyTo(visible_);
    changes_.push_back(std::move(change));
  }

  void StartRead() {
    const ShardKey key = AnyKey();
    const std::uint32_t first = Below(profile_.shard_blocks);
    const std::uint32_t count = 1 + Below(std::min(profile_.shard_blocks - first, 64U));
    std::vector<BlockInfo> expected;
    if (visible_.contains(key)) expected = visible_[key].blocks;
    expected.resize(first + count);
    expected.erase(expected.begin(), expected.begin() + first);
    // Some reads are slow enough to be overtaken by several batches.
    const Duration usual = medium().behaviour().delay_max;
    if (Below(4) == 0) medium().behaviour().delay_max = 20ms;
    reads_.push_back({std::move(expected), rig_.engine->Read(key, first, count)});
    medium().behaviour().delay_max = usual;
  }

  void Collect() {
    while (!failed_ && !changes_.empty() && !changes_.front().task.running()) {
      failed_ = !changes_.front().task.Take();
      if (failed_) break;
      changes_.front().ApplyTo(durable_);
      changes_.pop_front();
    }
    std::erase_if(reads_, [this](PendingRead& read) {
      if (read.task.running()) return false;
      const Result<Blocks> blocks = read.task.Take();
      Require(blocks && std::ranges::equal(blocks->info(), read.expected) &&
                  blocks->CountDamaged() == 0,
              "a read was wrong");
      return true;
    });
  }

  void Step() {
    if (Below(5) == 0) StartRead();
    StartChange();
    for (std::uint32_t turns = Below(profile_.depth) == 0 ? Below(8) : 0;
         !failed_ && (turns > 0 || changes_.size() >= profile_.depth); turns -= turns > 0 ? 1 : 0) {
      const bool alive = rig_.clock.Step(rig_.loop);
      Collect();
      ARK_CHECK(alive || failed_ || changes_.empty());
    }
  }

  void Crash() {
    if (Below(3) == 0) {
      rig_.Crash();
    } else {
      rig_.CutPower();
    }
  }

  void CrashAndRecover() {
    for (std::uint32_t turns = Below(6); turns > 0; --turns) rig_.clock.Step(rig_.loop);
    Collect();
    reads_.clear();
    for (Change& change : changes_) change.task = {};
    Crash();
    medium().behaviour().write_error = medium().behaviour().sync_error = 0;
    while (Below(3) == 0) {
      {
        const auto opening = Engine::Open(rig_.loop, *rig_.disk);
        for (std::uint32_t turns = Below(40); turns > 0; --turns) rig_.clock.Step(rig_.loop);
      }
      Crash();
    }
    const Status opened = rig_.Open();
    Require(opened.has_value(), opened ? "" : opened.error().message());
    if (!opened) return;

    visible_ = Survey();
    for (; durable_ != visible_ && !changes_.empty(); changes_.pop_front()) {
      changes_.front().ApplyTo(durable_);
    }
    Require(durable_ == visible_, "recovery gave no prefix that holds every acknowledged change");
    changes_.clear();
    failed_ = false;
  }

  Model Survey() {
    Model model;
    for (const ShardInfo& info : rig_.engine->ListByKey({}, SIZE_MAX)) {
      ModelShard& shard = model[info.key] = {info.version, info.stamp, {}};
      for (std::uint32_t first = 0; first < profile_.shard_blocks; first += 256) {
        const std::uint32_t count = std::min(256U, profile_.shard_blocks - first);
        const Result<Blocks> blocks = rig_.Await(rig_.engine->Read(info.key, first, count));
        Require(blocks->CountDamaged() == 0, "recovery kept a torn block");
        shard.blocks.insert(shard.blocks.end(), blocks->info().begin(), blocks->info().end());
      }
      const auto data = std::ranges::count(shard.blocks, BlockState::kData, &BlockInfo::state);
      const auto zero = std::ranges::count(shard.blocks, BlockState::kZero, &BlockInfo::state);
      Require(info.data_blocks == data && info.present_blocks == data + zero, "a count is wrong");
      shard.Trim();
    }
    return model;
  }

  std::mt19937_64 random_;
  Profile profile_;
  Rig rig_;
  std::uint64_t tag_ = 0;
  Model durable_;
  Model visible_;
  std::deque<Change> changes_;  // Between the two.
  std::vector<PendingRead> reads_;
  bool failed_ = false;
  std::string complaint_;
};

// How many times the usual number of seeds to run.
std::uint64_t Effort() {
  const char* wanted = std::getenv("ARK_ENGINE_EFFORT");  // NOLINT(concurrency-mt-unsafe)
  return wanted != nullptr ? std::stoull(wanted) : 1;
}

TEST(EngineModel, EveryCrashLeavesAPrefixWithAllAcknowledgedChanges) {
  const std::uint64_t seeds = 90 * Effort();
  EngineCounts total;
  std::uint64_t torn = 0;
  std::uint64_t errors = 0;
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    Trial trial(seed);
    ASSERT_TRUE(trial.Run(total)) << "seed " << seed << ": " << trial.complaint();
    torn += trial.medium().counts().torn_blocks;
    errors += trial.medium().counts().sync_errors;
  }
  EXPECT_GT(torn, 0U);
  EXPECT_GT(errors, 0U);
  EXPECT_GT(total.checkpoints, 0U);
  EXPECT_GT(total.barriers, 0U);
  EXPECT_GT(total.buffered_reads, 0U);
  EXPECT_GT(total.refusals, 0U);
  EXPECT_GT(total.verified_log_blocks, 0U);
  EXPECT_GT(total.torn_log_blocks, 0U);
}

TEST(EngineModel, TheLogKeepsMovingWhenShardsFillItsBudget) {
  constexpr Profile kCrowded{12000, 64, 1, 5000, 2, 12000, 128 * kMiB};
  EngineCounts total;
  for (std::uint64_t seed = 0; seed < 3 * Effort(); ++seed) {
    Trial trial(seed, kCrowded);
    ASSERT_TRUE(trial.Run(total)) << "seed " << seed << ": " << trial.complaint();
  }
  EXPECT_GT(total.refusals, 0U);
  EXPECT_GT(total.forced_checkpoints, 0U);
}

TEST(EngineModel, TheModelNoticesADiskThatIgnoresSyncs) {
  EngineCounts total;
  int caught = 0;
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    Trial trial(seed);
    trial.medium().behaviour().ignore_syncs = true;
    if (!trial.Run(total)) ++caught;
  }
  EXPECT_GT(caught, 0);
}

}  // namespace
}  // namespace ark
