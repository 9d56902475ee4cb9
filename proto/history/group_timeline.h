#pragma once

#include <span>
#include <string>

#include "proto/history/history.h"

namespace ark {

// The moments that every one of a group's disks can be restored to. Requires at least one disk.
Timeline GroupTimeline(const std::string& group, std::span<const Timeline> disks);

}  // namespace ark
