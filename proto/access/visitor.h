#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "proto/access/credentials.h"
#include "proto/wire.h"

namespace ark {

// What the caller on one accepted connection may do.
class Visitor {
 public:
  // Tickets for volumes on one connection. Past it they are forgotten, and shown again as needed.
  static constexpr std::size_t kShownMax = 4096;

  // Anything: the server has no credentials.
  Visitor() = default;
  // `proved` has a ticket.
  Visitor(const Clock& clock, const Pass& proved) : clock_(&clock), pass_(proved) {}

  bool encrypted() const { return pass_.encrypt; }
  // Whether the connection's own ticket is still good. It comes before each of the checks below,
  // and takes no lock unless the credentials have changed.
  Status CheckStanding();
  // In its place, for requests about a point that is open. A point's ticket then outlasts its
  // expiry and its key: reading on reveals nothing new, and a point that has left the history can
  // get no other ticket. Revocation still binds.
  Status CheckStandingToReadOn();
  // For a chunk server.
  Status CheckRequest(const FrameHeader& header) const;
  // For a store. Its other requests concern points that were opened.
  Status CheckOpening(ClusterId cluster, VolumeId volume, Stamp stamp) const;
  // Takes an Op::kShowTicket.
  Status Show(const Frame& frame);

 private:
  struct Shown {
    HostClaim host;
    WallTime expires;
  };

  const Clock* clock_ = nullptr;
  Pass pass_;
  std::optional<std::uint64_t> generation_;  // Of the credentials that last honoured it.
  WallTime now_;
  std::map<std::pair<VolumeId, WriterEpoch>, Shown> shown_;
};

}  // namespace ark
