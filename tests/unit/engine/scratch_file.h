#pragma once

#include <unistd.h>

#include <string>

namespace ark {

// A name in `folder` for a file that is deleted afterwards.
class ScratchFile {
 public:
  explicit ScratchFile(const std::string& folder)
      : path_(folder + "/ark-device-test-" + std::to_string(getpid())) {}
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile() { unlink(path_.c_str()); }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace ark
