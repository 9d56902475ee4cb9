#pragma once

#include <string>

#include "base/result.h"

namespace ark {

// Whether a qcow2 file, which QEMU has accepted, ends before one of its tables or compressed
// clusters does. QEMU reads zeros past the end of a file, and `qemu-img check` forgives a last
// cluster that is cut short, so such an image would yield holes or garbage instead of an error.
Result<bool> Qcow2EndsEarly(int fd, std::uint64_t file_bytes, const std::string& path);

}  // namespace ark
