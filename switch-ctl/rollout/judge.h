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

// Promote() for an operator. A stage stays PASSED while it falters, so without `force` this also
// goes by what its conductor finds now.
Result<Rollout> PromoteIfSound(const View& view, const Service& service, bool force,
                               const std::string& by, WallTime now);

// For one generation of one rollout. It remembers nothing that must outlive a crash: a successor
// probes the stage again and holds it for its whole time, since nobody was watching in between.
class Judge {
 public:
  enum class Action : std::uint8_t { kWait, kPass, kWiden, kRollBack };

  Action Weigh(const Service& service, const Finding& finding, BootTime now);
  // What holds the rollout up. Of a stage that has passed, it is empty only while the latest rounds
  // would pass it again.
  std::string Doubt(const Service& service) const;

 private:
  std::string why_;  // The latest finding's.
  std::optional<BootTime> unknown_since_;
  std::deque<bool> failed_;  // The latest rounds.
  std::uint32_t good_in_a_row_ = 0;
  std::optional<BootTime> held_since_;
};

}  // namespace ark::gray
