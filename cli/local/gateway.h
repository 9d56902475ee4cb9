#pragma once

#include <string>
#include <vector>

#include "client/claims/claims.h"

namespace ark {

namespace v1 {
class VolumeList;
}  // namespace v1

// The claims that the gateway cannot honour, since their volumes have had another writer. Read the
// claims before the volumes, or a new writer's would be among them.
std::vector<NbdClaim> SupersededClaims(std::vector<NbdClaim> claims, const v1::VolumeList& volumes);

}  // namespace ark
