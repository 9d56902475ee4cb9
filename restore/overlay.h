#pragma once

// A qcow2 file whose backing file is a point, and its way to independence.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/text/names.h"
#include "restore/qmp.h"

namespace ark {

// The file appears whole or not at all. It needs no cluster until it is opened.
Status CreateOverlay(const std::string& path, bool replace, const PointName& backing,
                     std::uint64_t size);

// The point that a qcow2 file's header names, even while a guest has the file open. Nothing if it
// has no backing file; kInvalid if it has one that is no point.
Result<std::optional<PointName>> BackingPointOf(const std::string& path);

// Has a running QEMU copy `backing` into the overlay that it has open, and returns once the overlay
// durably stands alone. A failure of `progress` cancels the copy; what it had copied is kept.
using StreamProgress = std::function<Status(std::uint64_t done, std::uint64_t total)>;
Status StreamOverlay(Qmp& monitor, const PointName& backing, std::uint64_t bytes_per_second,
                     const StreamProgress& progress);

}  // namespace ark
