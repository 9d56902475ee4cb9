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

void LaneBatches::Add(const Record& record, Bytes data) {
  ++records_;
  data_bytes_ += data.size();
  for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) {
    if (Concerns(record, lane, lanes_.size())) {
      lanes_[lane].Add(record, data);
    } else {
      lanes_[lane].Add({RecordKind::kSkip, record.stamp, record.time, 0, 1});
    }
  }
}

bool LaneBatches::full() const {
  return records_ >= kBatchRecordsMax || data_bytes_ >= kBatchBytes;
}

std::vector<std::string> LaneBatches::Finish() {
  std::vector<std::string> batches;
  batches.reserve(lanes_.size());
  for (BatchBuilder& lane : lanes_) batches.push_back(lane.Finish());
  records_ = data_bytes_ = 0;
  return batches;
}

}  // namespace ark
