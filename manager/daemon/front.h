#pragma once

// A manager that never leads: it vets operators' calls as the leader would, and passes them on. A
// gray release routes one account's calls to it, to try a new release on that account alone.

#include "proto/control/manager_client.h"
#include "proto/control/rpc.h"

namespace ark {

// `leaders` outlives `server`.
void AddFront(RpcServer& server, ManagerClient& leaders);

}  // namespace ark
