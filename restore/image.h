#pragma once

// Image files as the ends of a copy. Their IO blocks the loop, a piece at a time.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "restore/copy.h"

namespace ark {

enum class ImageFormat : std::uint8_t { kRaw, kQcow2 };

struct OpenedImage {
  std::unique_ptr<CopySource> source;
  ImageFormat format = ImageFormat::kRaw;
  std::vector<std::string> backing_files{};
  std::uint64_t padding_bytes = 0;  // Zeros that complete the last sector.
};

// A file or a block device. A damaged or truncated qcow2 image, or backing file, is kCorrupt.
//
// A guest can write a qcow2 header to its raw disk, naming any file of the host as its backing
// file. So without `format`, block devices and *.raw are raw, and backing files are followed only
// from *.qcow2.
Result<OpenedImage> OpenImage(const std::string& path, std::optional<ImageFormat> format);

// Whether a volume can hold a disk of `size`.
Status CheckImageSize(const std::string& path, std::uint64_t size);

// What stands at a path that is to be written.
enum class Destination : std::uint8_t {
  kNothing,
  kEmptyFile,
  kFile,
  kBlockDevice,
  kStream,          // A pipe or a character device.
  kStandardOutput,  // "-", or a name for it.
};
Result<Destination> InspectDestination(const std::string& path);
constexpr bool IsWrittenInPlace(Destination destination) {
  return destination >= Destination::kBlockDevice;
}

// A file is created, or replaced, only by Finish(). Devices and streams are written in place, raw,
// holes included.
Result<std::unique_ptr<CopyTarget>> CreateImage(const std::string& path, Destination destination,
                                                ImageFormat format, std::uint64_t size);

}  // namespace ark
