#pragma once

// The store's seam to its filesystem. Calls block, and are safe on any thread.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/result.h"

namespace ark {

// Stays readable after its name is removed.
class File {
 public:
  virtual ~File() = default;
  virtual Result<std::uint64_t> Size() = 0;
  // kCorrupt if the file ends first.
  virtual Status Read(std::uint64_t position, MutableBytes into) = 0;
  // Until Sync(), a power cut may keep any subset of the 512-byte sectors, and any of the sizes.
  virtual Status Write(std::uint64_t position, Bytes bytes) = 0;
  virtual Status Truncate(std::uint64_t size) = 0;
  virtual Status Sync() = 0;
};

struct FolderSpace {
  std::uint64_t total_bytes = 0;
  std::uint64_t free_bytes = 0;
};

// Files without subfolders.
class Folder {
 public:
  virtual ~Folder() = default;
  // For messages.
  virtual std::string PathOf(const std::string& name) const = 0;
  virtual Result<std::vector<std::string>> List() = 0;
  virtual Result<std::shared_ptr<File>> Open(const std::string& name) = 0;
  // Opens the file, making an empty one if there is none. Its name is durable on return.
  virtual Result<std::shared_ptr<File>> Create(const std::string& name) = 0;
  struct NewName {
    std::string existing;
    std::string added;
  };
  // Gives files second names, which are durable on return.
  virtual Status Link(const std::vector<NewName>& names) = 0;
  // Until Sync(), a power cut may undo it.
  virtual Status Remove(const std::string& name) = 0;
  virtual Status Sync() = 0;
  virtual Result<FolderSpace> Space() = 0;
};

enum class FolderAccess : std::uint8_t {
  kRead,
  kOwn,  // Makes the folder if need be; kBusy while another process owns it.
};
Result<std::shared_ptr<Folder>> OpenFolder(const std::string& path, FolderAccess access);

Result<std::string> ReadString(File& file, std::uint64_t position, std::size_t length);

}  // namespace ark
