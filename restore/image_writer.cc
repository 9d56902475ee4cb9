#include "restore/image_writer.h"

#include <fcntl.h>
#include <fmt/core.h>

#include "base/units.h"
#include "restore/file_io.h"

namespace ark {
namespace {

// Below this, the page cache's joining of neighbours is worth its copy.
constexpr std::size_t kDirectBytesMin = 256 * kKiB;
// Of up to a MiB each, which keeps a disk busy.
constexpr std::size_t kPendingMax = 4;

}  // namespace

ImageWriter::ImageWriter(int fd, std::string path)
    : fd_(fd),
      path_(std::move(path)),
      direct_(open(fmt::format("/proc/self/fd/{}", fd).c_str(), O_WRONLY | O_DIRECT | O_CLOEXEC)) {}

Status ImageWriter::Write(std::uint64_t offset, Buffer data) {
  const Bytes bytes = data.bytes();
  const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
  if (!direct_.valid() || bytes.size() < kDirectBytesMin ||
      (offset | bytes.size() | address) % kBlockBytes != 0) {
    // The kernel keeps the two kinds of write coherent only if they take turns.
    ARK_TRY(Drain());
    return WriteFully(fd_, offset, bytes, path_);
  }
  ARK_TRY(AwaitAllBut(kPendingMax - 1));
  pending_.push_back({std::move(data), std::async(std::launch::async, [this, offset, bytes] {
                        return WriteFully(direct_.get(), offset, bytes, path_);
                      })});
  return {};
}

Status ImageWriter::AwaitAllBut(std::size_t count) {
  while (pending_.size() > count) {
    const Status written = pending_.front().written.get();
    pending_.pop_front();
    ARK_TRY(written);
  }
  return {};
}

}  // namespace ark
