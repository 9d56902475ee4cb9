#include "tests/sim/guest.h"

#include <fmt/core.h>

#include <algorithm>

namespace ark {
namespace {

class CheckingSink final : public ReadSink {
 public:
  explicit CheckingSink(DiskModel& model) : model_(model), start_(model.BeginRead()) {}
  void OnData(std::uint64_t offset, Bytes bytes) override { Check({offset, bytes.size()}, bytes); }
  void OnHole(ByteRange range, BlockState /*state*/) override { Check(range, {}); }

  std::function<bool()> exempt;
  std::optional<std::string> wrong;
  std::uint64_t delivered = 0;

 private:
  void Check(ByteRange range, Bytes bytes) {
    delivered += range.length;
    if (!wrong && !exempt()) wrong = model_.CheckRead(start_, range, bytes);
  }
  DiskModel& model_;
  DiskModel::ReadStart start_;
};

}  // namespace

Guest::Guest(World& world, Wires& wires, HostId host, VolumeTruth& truth, WriterEpoch epoch,
             ClusterMap map, std::function<const ClusterMap*()> latest_map)
    : process(world, host),
      world_(world),
      truth_(truth),
      epoch_(epoch),
      network_(wires, process),
      client_(process, network_, std::move(map),
              [this, latest_map = std::move(latest_map)] {
                if (const ClusterMap* latest = latest_map()) client_.OfferMap(*latest);
              }),
      device_(OpenChunkVolume(client_, {truth.id, truth.size, epoch})) {}

// A writer that has been replaced may be told so, or be served what it last knew.
bool Guest::Superseded() const { return epoch_ != WriterEpoch() && epoch_ < truth_.granted; }

void Guest::Excuse(const Error& error) {
  const ErrorCode code = error.code();
  if (code == ErrorCode::kFenced && Superseded()) {
    world_.Reached("guest: fenced");
    stopping_ = true;
  } else if (code == ErrorCode::kNotFound && truth_.removed) {
    world_.Reached("guest: volume removed");
    stopping_ = true;
  } else if (code == ErrorCode::kNoSpace && truth_.may_be_full) {
    world_.Reached("guest: pool full");
  } else if (code == ErrorCode::kCorrupt && truth_.may_be_corrupt()) {
    world_.Reached("guest: the only copy was rotten");
  } else {
    world_.Violation("a guest got an error: " + error.message());
  }
}

Task<Status> Guest::Fence() {
  Status fenced = co_await FenceOlderWriters(client_, truth_.id, epoch_, {});
  if (!fenced) Excuse(fenced.error());
  if (fenced && epoch_ > truth_.holding) {
    truth_.holding = epoch_;
    truth_.model.CloseAll();
  }
  co_return fenced;
}

Task<Status> Guest::Change(ByteRange range, bool zeros) {
  // Such a change has no place in the model, so a read that shows it is wrong.
  const bool too_late = epoch_ < truth_.holding;
  const DiskModel::ChangeId id = truth_.model.Begin(too_late ? ByteRange() : range, zeros);
  const Stamp stamp{epoch_, ++sequence_};
  const Task<Status> change =
      zeros ? device_->Zero(range, stamp)
            : device_->Write(range.offset, DiskModel::DataOf(id, range), stamp);
  Status outcome = co_await change;
  if (!outcome) {
    Excuse(outcome.error());
    // A fenced writer's change is settled only once its successor has finished fencing.
    if (!Superseded()) truth_.model.Close(id);
    co_return outcome;
  }
  // Zeroing what a writer believes to be holes is no change at all.
  if (too_late && !zeros) world_.Violation("a write was accepted after a newer writer had started");
  truth_.model.Acknowledge(id);
  if (!zeros) truth_.written[range.offset] = std::max(truth_.written[range.offset], stamp);
  world_.Reached("guest: change acknowledged");
  co_return outcome;
}

Task<Status> Guest::Read(ByteRange range) {
  CheckingSink sink(truth_.model);
  sink.exempt = [this] { return Superseded(); };
  Status outcome = co_await device_->Read(range, sink);
  if (sink.wrong) world_.Violation(*sink.wrong);
  if (!outcome) Excuse(outcome.error());
  if (outcome && sink.delivered != range.length) world_.Violation("a read came back short");
  co_return outcome;
}

// A hole is a claim that it reads as zeros.
Task<> Guest::CheckBlockStatus(ByteRange range) {
  const DiskModel::ReadStart start = truth_.model.BeginRead();
  const Result<std::vector<Extent>> extents = co_await device_->BlockStatus(range);
  if (!extents) co_return Excuse(extents.error());
  std::uint64_t next = range.offset;
  for (const Extent& extent : *extents) {
    if (extent.range.offset != std::exchange(next, extent.range.end()) || next > range.end()) {
      co_return world_.Violation("a block status is out of order");
    }
    if (extent.state == BlockState::kData || Superseded()) continue;
    if (const auto wrong = truth_.model.CheckRead(start, extent.range, {})) {
      world_.Violation("block status: " + *wrong);
    }
  }
}

Task<> Guest::CheckChangedSince() {
  const std::map<std::uint64_t, Stamp> written = truth_.written;
  if (written.empty()) co_return;
  const Stamp since =
      std::next(written.begin(), static_cast<long>(world_.Below(written.size())))->second;
  const Result<std::vector<ByteRange>> changed = co_await device_->ChangedSince(since);
  if (!changed) co_return Excuse(changed.error());
  for (const auto& [offset, stamp] : written) {
    const ByteRange sector{offset, kSectorBytes};
    const auto covers = [&sector](const ByteRange& range) { return range.Overlaps(sector); };
    if (stamp > since && std::ranges::none_of(*changed, covers) && !Superseded()) {
      world_.Violation(fmt::format("the write at {} is not among the changes", offset));
    }
  }
}

// Most requests fall near the multiples of 256 KiB, where they overlap each other and cross shards.
ByteRange Guest::RandomRange() {
  const std::uint64_t sectors = truth_.size / kSectorBytes;
  std::uint64_t first = world_.Below(sectors);
  if (world_.Chance(0.85))
    first = (RoundDown(first, 512) + sectors + world_.Below(48) - 24) % sectors;
  std::uint64_t count = 1 + world_.Below(world_.Chance(0.02) ? 600 : 24);
  if (world_.Chance(0.4)) {
    first = RoundDown(first, 8);
    count = RoundUp(count, 8);
  }
  return {first * kSectorBytes, std::min(count, sectors - first) * kSectorBytes};
}

void Guest::Start(int depth) { tasks_.Spawn(Boot(depth)); }

Task<> Guest::Boot(int depth) {
  if (epoch_ != WriterEpoch()) (void)co_await Fence();
  for (int i = 0; i < depth; ++i) tasks_.Spawn(Work());
}

Task<> Guest::Work() {
  const bool writer = epoch_ != WriterEpoch();
  while (!stopping_) {
    const ByteRange range = RandomRange();
    const std::uint64_t dice = world_.Below(1000);
    if (dice < 10) {
      co_await CheckBlockStatus({range.offset, std::min(truth_.size - range.offset, 600 * kKiB)});
    } else if (dice < 20) {
      co_await CheckChangedSince();
    } else if (!writer || dice < 350) {
      (void)co_await Read(range);
    } else if (dice < 352) {
      (void)co_await Zero({range.offset, truth_.size - range.offset});
    } else {
      (void)co_await Change(range, dice < 450);
    }
    // Bursts, so that faults meet requests in flight without every moment being busy.
    if (world_.Chance(0.15)) co_await process.Sleep(world_.Between(0ms, 800ms));
  }
}

}  // namespace ark
