#pragma once

// `ark export`, whatever the point is read from.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/reactor.h"
#include "cli/command.h"
#include "restore/copy.h"

namespace ark {

// POINT, FILE, --format, --bwlimit and --salvage.
std::vector<Parameter> ExportParameters();

struct ExportSource {
  CopySource& data;
  std::string volume;
  std::optional<WallTime> time{};  // What the point resolved to; nothing for a live volume.
  // Optional. Called when all is read; if it fails, no file appears.
  std::function<Status()> validate{};
};

// Finds wrong usage in those parameters before anything is opened, and returns the point.
Result<PointName> CheckExport(Invocation& call);
// Asks before overwriting, copies with a progress bar, and reports.
Status RunExport(Invocation& call, Reactor& reactor, const ExportSource& source);

}  // namespace ark
