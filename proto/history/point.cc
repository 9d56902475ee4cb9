#include "proto/history/point.h"

#include "base/codec.h"

namespace ark {
namespace {

constexpr std::uint32_t kMagic = 0x504b5241;  // "ARKP"
constexpr std::uint32_t kVersion = 1;

}  // namespace

std::string EncodePoint(const PointDescriptor& point) {
  Encoder out;
  out.Put(kMagic, kVersion, point.cluster, point.volume,
          std::int64_t{point.time.time_since_epoch().count()}, point.size);
  out.PutString(point.name);
  out.Put(static_cast<std::uint32_t>(point.lanes.size()));
  for (const PointLane& lane : point.lanes) {
    out.Put(lane.stamp, static_cast<std::uint32_t>(lane.homes.size()));
    for (const std::string& home : lane.homes) out.PutString(home);
  }
  if (!point.ticket.empty()) out.PutString(point.ticket);
  return out.Take();
}

Result<PointDescriptor> DecodePoint(Bytes bytes) {
  Decoder in(bytes);
  in.Require(in.Get<std::uint32_t>() == kMagic);
  if (const auto version = in.Get<std::uint32_t>(); in.ok() && version != kVersion) {
    return Error(ErrorCode::kUnsupported,
                 "point descriptor version " + std::to_string(version) + " is unknown");
  }
  PointDescriptor point;
  point.cluster = in.Get<ClusterId>();
  point.volume = in.Get<VolumeId>();
  point.time = WallTime(Duration(in.Get<std::int64_t>()));
  point.size = in.Get<std::uint64_t>();
  point.name = in.GetString();
  const auto lanes = in.Get<std::uint32_t>();
  in.Require(lanes > 0 && lanes <= kLanesMax && point.size <= kVolumeBytesMax);
  for (std::uint32_t i = 0; i < lanes && in.ok(); ++i) {
    PointLane& lane = point.lanes.emplace_back();
    lane.stamp = in.Get<Stamp>();
    const auto homes = in.Get<std::uint32_t>();
    in.Require(homes > 0);
    while (lane.homes.size() < homes && in.ok()) lane.homes.push_back(in.GetString());
  }
  if (in.remaining() > 0) point.ticket = in.GetString();
  if (!in.ok()) return Error(ErrorCode::kInvalid, "the point descriptor is malformed");
  return point;
}

}  // namespace ark
