#pragma once

// qcow2 by way of QEMU's own tools: qemu-img examines an image, and qemu-nbd carries its data.

#include <memory>
#include <string>

#include "restore/file_io.h"
#include "restore/image.h"

namespace ark {

struct ProbedImage {
  std::string format;  // As QEMU names it.
  std::string backing_file;
};

// Paths are absolute, so that QEMU takes none for an option or a protocol.
// It opens no other file than `path`.
Result<ProbedImage> ProbeImage(const std::string& path);
Result<OpenedImage> OpenQcow2(const std::string& path);
Result<std::unique_ptr<CopyTarget>> CreateQcow2(std::unique_ptr<PendingFile> file,
                                                std::uint64_t size);

}  // namespace ark
