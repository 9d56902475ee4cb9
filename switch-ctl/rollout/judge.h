#pragma once

// When a stage has passed, when to widen, and when to roll back. It makes no system calls.

#include <cstdint>
#include <deque>
#include <optional>
#include <string>

#include "base/clock.h"
#include "switch-ctl/rollout/view.h"

namespace ark::gray {

// One round's look at a stage.
struct Finding {
  enum class Kind : std::uint8_t {
    kGood,
    kImpaired,  // It works, but not so that it may widen.
    kUnknown,   // It is not in place, or the fault is not the gray version's.
    kBad,
  };
  Kind kind = Kind::kGood;
  std::string why{};
};

// From the reports alone, before any probe. `conductor` is the sidecar that looks.
Finding Inspect(const View& view, const Service& service, const Report& conductor);

// For one generation of one rollout. It remembers nothing that must outlive a crash: a successor
// probes the stage again and holds it for its whole time, since nobody was watching in between.
class Judge {
 public:
  enum class Action : std::uint8_t { kWait, kPass, kWiden, kRollBack };

  explicit Judge(BootTime now) : last_known_(now) {}

  Action Weigh(const Service& service, const Finding& finding, BootTime now);

 private:
  BootTime last_known_;
  std::deque<bool> failed_;  // The latest rounds.
  std::uint32_t good_in_a_row_ = 0;
  std::optional<BootTime> held_since_;
};

}  // namespace ark::gray
