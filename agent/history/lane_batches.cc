#include "agent/history/lane_batches.h"

#include "proto/history/point.h"

namespace ark {
namespace {

constexpr std::size_t kBatchBytes = 2 * kMiB;
static_assert(kBatchBytes + kRecordDataBytesMax <= kBatchDataBytesMax);

// A change that crosses stripes goes whole to each of their lanes, which are read only within their
// own stripes.
bool Concerns(const Record& record, std::uint32_t lane, std::size_t lanes) {
  if (record.kind != RecordKind::kWrite && record.kind != RecordKind::kZero) return true;
  return NextInLane(record.offset, lane, lanes) < record.offset + record.length;
}

}  // namespace

std::uint64_t NextInLane(std::uint64_t offset, std::uint32_t lane, std::size_t lanes) {
  const std::uint64_t ahead = (lane + lanes - LaneOf(offset, lanes)) % lanes;
  return ahead == 0 ? offset : RoundDown(offset, kLaneStripeBytes) + ahead * kLaneStripeBytes;
}

void LaneBatches::Lane::CloseSkip() {
  if (skip.length > 0) batch.Add(skip);
  skip.length = 0;
}

void LaneBatches::Add(const Record& record, Bytes data) {
  ++records_;
  data_bytes_ += data.size();
  for (std::uint32_t index = 0; index < lanes_.size(); ++index) {
    Lane& lane = lanes_[index];
    if (Concerns(record, index, lanes_.size())) {
      lane.CloseSkip();
      lane.batch.Add(record, data);
    } else {
      lane.skip.stamp = record.stamp;
      lane.skip.time = record.time;
      ++lane.skip.length;
    }
  }
}

// A skip stands for at least one record, so no lane has more than the volume.
bool LaneBatches::full() const {
  return records_ >= kBatchRecordsMax || data_bytes_ >= kBatchBytes;
}

std::vector<std::string> LaneBatches::Finish() {
  std::vector<std::string> batches;
  for (Lane& lane : lanes_) {
    lane.CloseSkip();
    batches.push_back(lane.batch.Finish());
  }
  records_ = data_bytes_ = 0;
  return batches;
}

}  // namespace ark
