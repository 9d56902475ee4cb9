#include "agent/tickets.h"

#include <algorithm>

#include "proto/access/credentials.h"

namespace ark {
namespace {

// How long a former reader could go on, and how long readers outlast an absent agent.
constexpr Duration kReaderLifetime = std::chrono::days(7);

std::string Mint(Narrowing narrowing) {
  const std::optional<Ticket> own = OwnPass(false).ticket;
  if (!own) return {};
  // The next writer ends a writer's ticket, and one for connecting reaches no data.
  const bool reader = narrowing.scope != Scope::kMap && narrowing.writer == WriterEpoch();
  const WallTime expires =
      reader ? SystemClock().WallNow() + kReaderLifetime : own->claim.expires();
  narrowing.expires_ns = expires.time_since_epoch().count();
  return EncodeTicket(NarrowTicket(*own, narrowing));
}

}  // namespace

std::string TicketFor(VolumeId volume, WriterEpoch writer) {
  if (volume == VolumeId()) return Mint({.scope = Scope::kMap});
  return Mint({.scope = Scope::kVolume, .volume = volume, .writer = writer});
}

std::string EncodeWithTicket(PointDescriptor point) {
  if (point.lanes.empty()) return EncodePoint(point);
  const auto [oldest, newest] = std::ranges::minmax(point.lanes, {}, &PointLane::stamp);
  point.ticket = Mint({.scope = Scope::kPoint,
                       .volume = point.volume,
                       .cluster = point.cluster,
                       .oldest = oldest.stamp,
                       .newest = newest.stamp});
  return EncodePoint(point);
}

}  // namespace ark
