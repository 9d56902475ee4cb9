#pragma once

// What commands ask about a volume's history. The calls block. They go to this host's agent, which
// passes them on if another agent looks after the volume.

#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/result.h"
#include "proto/agent/messages.h"

namespace ark {

struct ProtectionReport {
  Protection state = Protection::kStalled;
  double lag_seconds = 0;  // The age of the newest point; zero if that is unknown.
  std::string reason{};    // What is wrong, if anything is.
  WallTime point{};        // If current: an instant since the request that can be restored.
};

// "current", "catching-up", "stalled" or "off".
std::string_view NameOf(Protection state);

// Returns once every store that is working durably holds a valid point with every write that was
// acknowledged before the call, and at least one does. The result is that point's time.
Result<WallTime> SyncVolume(const std::string& ark_dir, const std::string& name, Duration limit);

// Asks the stores afresh, which also extends an idle volume's history up to now. It takes about a
// second at most. An agent that does not answer makes the state kStalled.
Result<ProtectionReport> QueryProtection(const std::string& ark_dir, const std::string& name);

std::string EncodeReport(const ProtectionReport& report);
Result<ProtectionReport> DecodeReport(std::string_view body);

}  // namespace ark
