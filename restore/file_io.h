#pragma once

// Blocking file IO. `name` is for messages. A caught signal makes a blocked call fail.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/buffer.h"
#include "base/fd.h"
#include "base/result.h"

namespace ark {

// The end of the file is an error.
Status ReadFully(int fd, std::uint64_t offset, MutableBytes into, std::string_view name);
// Without an offset, writes at the descriptor's position.
Status WriteFully(int fd, std::optional<std::uint64_t> offset, Bytes bytes, std::string_view name);

// A file that appears under its name whole, or not at all. Until then it has no name, so even
// kill -9 leaves nothing behind; on a filesystem that cannot do that, it has a hidden one.
class PendingFile {
 public:
  // With `replace`, it will take the place and mode of the file at `path`, following a link.
  static Result<std::unique_ptr<PendingFile>> Create(const std::string& path, bool replace);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  int fd() const { return file_.get(); }
  const std::string& path() const { return path_; }
  // By which another process of this user can open it meanwhile.
  std::string PathForOthers() const;
  // Durably.
  Status Publish();

 private:
  PendingFile() = default;

  std::string path_;
  std::string folder_;
  std::string hidden_path_;
  bool replace_ = false;
  bool hidden_exists_ = false;
  Fd file_;
};

}  // namespace ark
