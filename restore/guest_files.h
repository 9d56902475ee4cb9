#pragma once

// The files on a guest's disks. A guest wrote all of it, so no name or figure here is to be
// trusted.

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/result.h"

namespace ark {

struct GuestFile {
  std::string name{};
  std::uint32_t mode = 0;  // As st_mode. Zero if the file cannot be examined.
  std::uint64_t size = 0;
  std::int64_t modified_seconds = 0;
  std::int64_t uid = 0;
  std::int64_t gid = 0;
};

// Paths are absolute. Every call blocks.
class GuestFiles {
 public:
  virtual ~GuestFiles() = default;
  // Follows symbolic links, inside the guest.
  virtual Result<GuestFile> Examine(const std::string& path) = 0;
  // Does not follow them.
  virtual Result<std::vector<GuestFile>> List(const std::string& folder) = 0;
  virtual Result<std::string> ReadLink(const std::string& path) = 0;
  virtual Status Download(const std::string& path, int fd) = 0;
};

std::string JoinGuestPath(const std::string& folder, const std::string& name);

struct Extraction {
  std::uint64_t files = 0;
  std::uint64_t bytes = 0;
  std::vector<std::string> skipped{};  // Devices, pipes and sockets.
  std::vector<std::string> failed{};   // Each with its cause.
};

// Copies a file or a tree as `cp -r` would: into `destination` if that is a folder, and otherwise
// to that name. It only ever creates: nothing on the host is replaced, no link is followed below
// `destination`, and owners and set-id bits are dropped. It carries on past a file that it cannot
// copy, and stops when `progress` fails.
Result<Extraction> Extract(GuestFiles& guest, const std::string& path,
                           const std::string& destination,
                           const std::function<Status(const Extraction&)>& progress);

}  // namespace ark
