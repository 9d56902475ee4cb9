#include "tests/sim/world.h"

#include "base/log.h"

namespace ark {

void World::Step() {
  Process* next = nullptr;
  BootTime earliest = BootTime::max();
  for (Process& process : processes_) {
    if (process.frozen) continue;
    const BootTime due =
        process.HasReady() ? clock.Now() : process.NextDeadline().value_or(BootTime::max());
    if (due < earliest) {
      earliest = due;
      next = &process;
    }
  }
  ARK_CHECK(next != nullptr);
  clock.AdvanceTo(earliest);
  next->RunDue();
}

void World::Violation(const std::string& what) {
  Log(LogLevel::kError, "violation: {}", what);
  if (violation.empty()) violation = what;
}

}  // namespace ark
