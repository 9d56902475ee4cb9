#pragma once

#include "chunk-server/replication/term.h"

namespace ark {

// Establishes a new term's invariant: shuts earlier terms out of every member, brings each shard to
// the highest version that a required member has, and notes what the joining members are missing.
//
// Versions can differ among required members only by writes that were never acknowledged, or that
// one of them has lost to rot at the end of its log. Taking the highest is right in both cases.
Task<Status> Settle(Term& term);

}  // namespace ark
