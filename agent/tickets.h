#pragma once

// The tickets that an agent hands to the programs on its host, narrowed from the host's own. Each
// is encoded, and empty on a host without credentials. Whether the asker may have one is not
// decided here.

#include <string>

#include "proto/history/point.h"

namespace ark {

// For connecting if there is no volume, and for reading if there is no writer.
std::string TicketFor(VolumeId volume, WriterEpoch writer);
// The point, encoded with a ticket for it alone.
std::string EncodeWithTicket(PointDescriptor point);

}  // namespace ark
