#pragma once

#include <cstddef>
#include <string>

#include "base/text/json.h"
#include "proto/history/history.h"

namespace ark {

// A range is narrowed to whole microseconds, so that its ends still lie inside it after a script
// has read them as doubles.
Json TimelineAsJson(const Timeline& timeline);

// A plot `columns` wide, then the ranges, gaps and points.
std::string TimelineAsText(const Timeline& timeline, std::size_t columns,
                           const std::string& zone = {});

}  // namespace ark
