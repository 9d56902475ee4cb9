#pragma once

// One writer at a time, enforced by the OSDs.
//
// A writer has a connection of its own, and enrols by taking a shared lock on the volume's head,
// which makes the OSD record its address. A fence raises the epoch in the head, and then puts the
// enrolled addresses on Ceph's blocklist. A writer reads the epoch after it has enrolled, so it
// either learns of the fence or is known to it. The blocklist covers objects that do not exist yet,
// at a cost that does not depend on the volume.

#include "client/rados/space.h"

namespace ark::ceph {

// Before its first read or change, and after the fence for its epoch.
Task<Status> Enrol(Space& space, WriterEpoch writer);
// After its last change.
Task<Status> Withdraw(Space& space, WriterEpoch writer);

// Raises the head to `wanted`, and shuts out the writers that this ends. It needs the host's key,
// and may be repeated.
Task<Status> Fence(Space& space, Head wanted);

}  // namespace ark::ceph
