#pragma once

// Tries whether something answers. Destroying a task closes its connection, or kills its program.

#include <string>

#include "base/reactor.h"
#include "base/result.h"
#include "switch-ctl/rules/gray.pb.h"

namespace ark::gray {

Task<Status> Connects(Reactor& reactor, std::string address, Duration limit);

struct ProbeContext {
  // Programs come from here alone, so that changing rules does not let anyone run what they like.
  std::string program_dir;
  std::string service;
  std::string stage;
  Duration limit{};
};
// The error names the probe, and says what it found.
Task<Status> RunProbe(Reactor& reactor, Probe probe, ProbeContext context);

}  // namespace ark::gray
