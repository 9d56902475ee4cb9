#pragma once

// How a store's background work follows the chunk servers' latency guard: before each short turn
// of work, it asks them. A server keeps nothing for a store, so either may die at any time.

#include <cstdint>

namespace ark {

struct StoreTurnRequest {
  std::uint32_t took_us = 0;    // The store's last turn.
  std::uint32_t rested_us = 0;  // Since then.
  std::uint32_t behind = 0;     // 1 asks for the share of a last copy.
};
static_assert(sizeof(StoreTurnRequest) == 12);

struct StoreTurn {
  std::uint32_t wait_us = 0;  // If not zero, the store asks again after this long.
  std::uint32_t work_us = 0;
  std::uint32_t among_guests = 0;
};
static_assert(sizeof(StoreTurn) == 12);

}  // namespace ark
