#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <random>
#include <string>

#include "ark-store/files.h"

namespace ark {

// A store's folder in memory, with the faults of a real one. It outlives the stores that use it.
// Not thread-safe.
class MemoryFolder final : public Folder {
 public:
  explicit MemoryFolder(std::uint64_t capacity_bytes = std::uint64_t{1} << 40)
      : capacity_bytes_(capacity_bytes) {}

  std::string PathOf(const std::string& name) const override { return "memory/" + name; }
  Result<std::vector<std::string>> List() override;
  Result<std::shared_ptr<File>> Open(const std::string& name) override;
  Result<std::shared_ptr<File>> Create(const std::string& name) override;
  Status Link(const std::vector<NewName>& names) override;
  Status Remove(const std::string& name) override;
  Status Sync() override;
  Result<FolderSpace> Space() override;

  // After `changes` more writes, syncs and the like, the next `failures` fail with kIo. A failed
  // write may have been made in part. By default all fail from then on, as if the process had died
  // there.
  void FailAfter(std::uint64_t changes, std::uint64_t failures = UINT64_MAX);
  bool failing() const { return changes_left_ == 0 && failures_left_ > 0; }
  // Ends the failures and loses nothing, like a restart of the process.
  void Revive() { failures_left_ = 0; }
  // Also keeps a random part of what was not synced. Destroy the store first.
  void CutPower(std::mt19937_64& random);

  void set_capacity_bytes(std::uint64_t bytes) { capacity_bytes_ = bytes; }
  std::uint64_t used_bytes() const;
  std::uint64_t read_bytes() const { return read_bytes_; }
  std::uint64_t syncs() const { return syncs_; }
  // For looking at and damaging a file at rest.
  const std::string& Contents(const std::string& name) const;
  void FlipBit(const std::string& name, std::uint64_t position);

 private:
  class MemoryFile;
  Status Change();

  std::uint64_t capacity_bytes_;
  std::uint64_t changes_left_ = 0;
  std::uint64_t failures_left_ = 0;
  bool failed_ = false;  // Only the first failing write is made in part.
  std::uint64_t read_bytes_ = 0;
  std::uint64_t syncs_ = 0;
  std::map<std::string, std::shared_ptr<MemoryFile>> files_;
  std::map<std::string, std::shared_ptr<MemoryFile>> removed_;  // Until the names are next synced.
};

}  // namespace ark
