#pragma once

// A serving primary's background work. Both are paced by the latency guard, and stop when the term
// ends.

#include "chunk-server/replication/term.h"

namespace ark {

// Copies what a joining member is missing.
Task<Status> BringUpToDate(Term& term, Term::Member& joiner);

// How far a scrub has come. It outlasts terms, so that a pause does not start it over.
struct ScrubProgress {
  std::uint64_t scrub = 0;
  std::optional<ShardKey> after{};
  std::uint64_t repaired_blocks = 0;
  std::uint64_t lost_blocks = 0;
  std::set<VolumeId> lost_volumes{};
};

// Reads every block on every required member, and mends the damaged ones.
Task<Status> Scrub(Term& term, ScrubProgress& progress);

}  // namespace ark
