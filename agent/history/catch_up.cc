#include "agent/history/catch_up.h"

#include <deque>

#include "base/codec.h"
#include "base/task_window.h"

namespace ark {
namespace {

constexpr std::uint64_t kRoundBytes = 2 * kMiB;
constexpr std::size_t kRoundRangesMax = 256;
// Few enough that a guest's requests do not queue long behind them.
constexpr std::size_t kReadsMax = 8;
constexpr std::uint32_t kResumeMagic = 0x554b5241;  // "ARKU"
constexpr std::uint32_t kResumeVersion = 1;

struct Copy {
  ByteRange range;
  Buffer data{};
};

Task<Status> ReadCopy(Source& source, BlockDevice& disk, Stamp head, Copy& copy) {
  const Stamp finished = source.feed().tail()->stamp;
  ARK_CO_ASSIGN(copy.data, co_await source.reads().Read(disk, copy.range, head, finished));
  co_return Status();
}

// As runs of data and of zeros, so that holes stay holes.
void AddCopy(const Copy& copy, Stamp head, BatchBuilder& batch) {
  const auto block_at = [&](std::uint64_t at) {
    const std::uint64_t end = std::min(RoundDown(at, kBlockBytes) + kBlockBytes, copy.range.end());
    return copy.data.bytes().subspan(at - copy.range.offset, end - at);
  };
  for (std::uint64_t begin = copy.range.offset; begin < copy.range.end();) {
    const bool zero = IsAllZero(block_at(begin));
    std::uint64_t end = begin + block_at(begin).size();
    while (end < copy.range.end() && IsAllZero(block_at(end)) == zero) end += block_at(end).size();
    const Record record{.kind = zero ? RecordKind::kCopyZero : RecordKind::kCopy,
                        .stamp = head,
                        .offset = begin,
                        .length = end - begin};
    batch.Add(record, copy.data.bytes().subspan(begin - copy.range.offset, zero ? 0 : end - begin));
    begin = end;
  }
}

}  // namespace

void AddLaneShare(RangeSet changes, std::uint32_t lane, std::uint32_t lanes, RangeSet& dirty) {
  while (!changes.empty()) {
    const ByteRange range = changes.TakeFirst(kVolumeBytesMax);
    for (std::uint64_t at = NextInLane(range.offset, lane, lanes); at < range.end();) {
      const std::uint64_t end = std::min(range.end(), RoundUp(at + 1, kLaneStripeBytes));
      dirty.Add({at, end - at});
      at = NextInLane(end, lane, lanes);
    }
  }
}

Task<Result<RangeSet>> FindChanges(Surroundings& surroundings, Stamp since, std::uint64_t size) {
  Result<std::vector<ByteRange>> ranges = co_await surroundings.AskWriter(since);
  if (!ranges) {
    const std::unique_ptr<BlockDevice> disk = surroundings.OpenDisk(size);
    ranges = co_await disk->ChangedSince(since);
  }
  if (!ranges) co_return ranges.error().While("finding what changed");
  RangeSet changes;
  for (const ByteRange& range : *ranges) changes.Add(range);
  changes.Clip({0, size});
  co_return changes;
}

Task<Status> CopySome(Source& source, BlockDevice& disk, RangeSet& dirty, Stamp head,
                      BatchBuilder& batch) {
  std::deque<Copy> copies;
  TaskWindow reads(kReadsMax);
  for (std::uint64_t bytes = 0;
       bytes < kRoundBytes && copies.size() < kRoundRangesMax && !dirty.empty();) {
    const bool healthy = co_await reads.Room();
    if (!healthy) break;
    Copy& copy = copies.emplace_back(Copy{dirty.TakeFirst(kMiB)});
    bytes += copy.range.length;
    reads.Add(ReadCopy(source, disk, head, copy));
  }
  const Status read = co_await reads.Finish();
  for (const Copy& copy : copies) {
    if (read) {
      AddCopy(copy, head, batch);
    } else {
      dirty.Add(copy.range);
    }
  }
  if (!read) co_return read.error().While("reading the disk");
  co_return Status();
}

std::string EncodeResume(const RangeSet& dirty) {
  Encoder encoder;
  encoder.Put(kResumeMagic, kResumeVersion, dirty.Hull());
  return encoder.Take();
}

ByteRange DecodeResume(std::string_view resume) {
  Decoder decoder(AsBytes(resume));
  decoder.Require(decoder.Get<std::uint32_t>() == kResumeMagic);
  decoder.Require(decoder.Get<std::uint32_t>() == kResumeVersion);
  const auto hull = decoder.Get<ByteRange>();
  decoder.Require(hull.offset <= kVolumeBytesMax && hull.length <= kVolumeBytesMax);
  return decoder.ok() ? hull : ByteRange{0, kVolumeBytesMax};
}

}  // namespace ark
