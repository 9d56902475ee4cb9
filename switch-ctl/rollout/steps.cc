#include "switch-ctl/rollout/steps.h"

#include <fmt/core.h>

#include "base/text/ascii.h"
#include "base/text/quantities.h"

namespace ark::gray {
namespace {

// Every sidecar reads the whole record several times a second.
constexpr int kHistoryMax = 32;
constexpr std::size_t kTextBytesMax = 400;

Error NotUnderWay(const Service& service) {
  const char* state = "has no stages; add some to its file";
  if (service.rollout.phase() == Rollout::COMPLETE) state = "is already complete";
  if (service.rollout.phase() == Rollout::ROLLED_BACK) {
    state = "was rolled back; start again with 'ark gray apply --restart FILE'";
  }
  return {ErrorCode::kInvalid, fmt::format("service {} {}", Quote(service.name()), state)};
}

}  // namespace

Rollout Pass(const Service& service, WallTime now) {
  Rollout next = service.rollout;
  next.set_phase(Rollout::PASSED);
  Record(next, fmt::format("stage {} passed", Quote(service.stage().name())), now);
  return next;
}

bool CanWiden(const Service& service) {
  return service.stages_in_force() < service.rules->stages_size() || service.stage().everyone();
}

Result<Rollout> Promote(const Service& service, bool force, const std::string& by, WallTime now) {
  if (!service.under_way()) return NotUnderWay(service);
  const std::string stage =
      fmt::format("stage {} of service {}", Quote(service.stage().name()), Quote(service.name()));
  if (!CanWiden(service)) {
    return Error(ErrorCode::kInvalid,
                 stage + " is its last; to finish, add one with 'everyone = true' to its file");
  }
  if (service.rollout.phase() != Rollout::PASSED && !force) {
    return Error(ErrorCode::kBusy,
                 stage + " has not passed its probes; see 'ark gray status', or use --force");
  }
  Rollout next = service.rollout;
  next.set_generation(next.generation() + 1);
  if (service.stage().everyone()) {
    next.set_phase(Rollout::COMPLETE);
    Record(next, "completed by " + by, now);
  } else {
    next.set_phase(Rollout::PROBING);
    next.set_stage(next.stage() + 1);
    const Stage& entered = service.rules->stages(service.stages_in_force());
    Record(next, fmt::format("widened to stage {} by {}", Quote(entered.name()), by), now);
  }
  return next;
}

Result<Rollout> RollBack(const Service& service, const std::string& reason, WallTime now) {
  if (service.rollout.phase() == Rollout::ROLLED_BACK) return service.rollout;
  if (service.stages_in_force() == 0) return NotUnderWay(service);
  Rollout next = service.rollout;
  next.set_generation(next.generation() + 1);
  next.set_phase(Rollout::ROLLED_BACK);
  next.set_reason(Tidy(reason));
  Record(next, fmt::format("rolled back from stage {}: {}", Quote(service.stage().name()), reason),
         now);
  return next;
}

void Record(Rollout& rollout, const std::string& text, WallTime now) {
  Event& event = *rollout.add_history();
  event.set_at_ns(now.time_since_epoch().count());
  event.set_text(Tidy(text));
  const int excess = rollout.history_size() - kHistoryMax;
  if (excess > 0) rollout.mutable_history()->DeleteSubrange(0, excess);
}

std::string Tidy(std::string_view text) {
  std::string tidy(Trim(text).substr(0, kTextBytesMax));
  for (char& c : tidy) {
    if (c < ' ' || c > '~') c = IsSpace(c) ? ' ' : '?';
  }
  return tidy;
}

}  // namespace ark::gray
