#include "client/restoring/fill_plan.h"

#include <algorithm>

#include "client/point/point_device.h"
#include "client/restoring/parent.h"

namespace ark {
namespace {

// The usual shard, so that neighbouring pieces go to different servers.
constexpr std::uint64_t kPieceBytes = kMiB;
static_assert(kLaneStripeBytes % kHomeStripeBytes == 0 && kHomeStripeBytes % kPieceBytes == 0);

}  // namespace

Task<Result<std::shared_ptr<FillPlan>>> FillPlan::Make(BlockDevice& parent, FillOptions options) {
  const ByteRange all{0, options.parent_size};
  ARK_CO_ASSIGN(std::vector<ByteRange> spans, co_await FindDataIn(parent, all));
  co_return std::make_shared<FillPlan>(std::move(spans), options);
}

FillPlan::FillPlan(std::vector<ByteRange> spans, FillOptions options)
    : spans_(std::move(spans)), options_(options), claimed_until_(options.lanes) {
  for (const ByteRange& span : spans_) total_bytes_ += span.length;
}

std::uint64_t FillPlan::done_bytes() const {
  const std::scoped_lock lock(mutex_);
  return done_bytes_;
}

std::vector<ByteRange> FillPlan::Claim() {
  const std::scoped_lock lock(mutex_);
  std::vector<ByteRange> pieces;
  for (std::size_t tried = 0; tried < options_.lanes && pieces.empty(); ++tried) {
    pieces = ClaimIn(turn_++ % options_.lanes);
  }
  return pieces;
}

std::vector<ByteRange> FillPlan::ClaimIn(std::size_t lane) {
  std::uint64_t& from = claimed_until_[lane];
  auto span = spans_.begin();
  for (;; from = RoundUp(from + 1, kLaneStripeBytes)) {
    span = std::ranges::upper_bound(span, spans_.end(), from, {}, &ByteRange::end);
    if (span == spans_.end()) return {};
    from = std::max(from, RoundDown(span->offset, kHomeStripeBytes));
    if (LaneOf(from, options_.lanes) == lane) break;
  }
  const ByteRange stripe{from, kHomeStripeBytes};
  from = stripe.end();
  std::vector<ByteRange> pieces;
  for (; span != spans_.end() && span->offset < stripe.end(); ++span) {
    const ByteRange part = Overlap(*span, stripe);
    for (auto at = RoundDown(part.offset, kPieceBytes); at < part.end(); at += kPieceBytes) {
      pieces.push_back(Overlap(part, {at, kPieceBytes}));
    }
  }
  return pieces;
}

Duration FillPlan::Pace(BootTime now, std::uint64_t bytes) {
  if (options_.bytes_per_second == 0) return {};
  const Duration cost(bytes * std::nano::den / options_.bytes_per_second);
  const std::scoped_lock lock(mutex_);
  paid_until_ = std::max(paid_until_, now) + cost;
  return paid_until_ - now;
}

void FillPlan::NoteDone(ByteRange piece) {
  const std::scoped_lock lock(mutex_);
  done_bytes_ += piece.length;
}

void FillPlan::NoteDamage(const Error& why) {
  const std::scoped_lock lock(mutex_);
  if (!damage_) damage_ = why;
}

Status FillPlan::Outcome() const {
  const std::scoped_lock lock(mutex_);
  if (damage_) return *damage_;
  if (done_bytes_ == total_bytes_) return {};
  return Error(ErrorCode::kUnavailable, "the fill was cut short");
}

}  // namespace ark
