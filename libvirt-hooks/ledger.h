#pragma once

// A domain's ledger: every version of its XML, NVRAM and TPM state, and what is known of its
// snapshots. It is an append-only log in the volume DOMAIN.libvirt, so the stores keep it as they
// keep the disks, and its newest point has all of it.
//
// A crash may tear the last record, which readers ignore and the next append overwrites. Writers
// take turns through the volume's one-writer rule.

#include <memory>
#include <string>
#include <vector>

#include "libvirt-hooks/cluster.h"
#include "libvirt-hooks/record.h"

namespace ark::virt {

struct SnapshotNote {
  WallTime time{};
  std::string name{};         // Ark's.
  std::string consistency{};  // One of those below.
  // For one that libvirt took.
  std::string libvirt_name{};
  std::string libvirt_time{};
  std::string memory_file{};
  std::string memory_identity{};  // See IdentityOf().
};
inline constexpr const char* kCrashConsistent = "crash-consistent";
inline constexpr const char* kFilesystemConsistent = "filesystem-consistent";
inline constexpr const char* kWithMemory = "with-memory";
inline constexpr const char* kShutOff = "shut-off";

class Ledger {
 public:
  // From the volume, or from the stores if that is gone. Empty if the domain never had one.
  static Result<Ledger> Read(const std::string& ark_dir, const std::string& domain);
  // Keeps other writers out until it is destroyed.
  static Result<Ledger> Lock(const std::string& ark_dir, const std::string& domain);

  // Oldest first.
  std::vector<const Record*> States() const;
  // The newest state from no later than `time`, if there is one.
  const Record* StateAt(WallTime time) const;
  Result<std::vector<SnapshotNote>> Snapshots() const;

  // These need the lock.
  Status AddState(WallTime time, const Fields& state);
  Status AddSnapshot(const SnapshotNote& note);

 private:
  Status Load(OpenDisk& disk);
  Status Append(Record record);

  std::string name_;
  std::vector<Record> records_;
  std::uint64_t end_ = 0;
  std::unique_ptr<OpenDisk> writer_;
};

}  // namespace ark::virt
