#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/fd.h"
#include "base/result.h"

namespace ark {

// Knows which of this host's writers are alive, even those that are frozen or have not yet found
// a restarted agent. Each holds a locked file, named by its token, that the kernel unlocks when it
// dies. Nothing here needs to survive a reboot.
class WriterLocks {
 public:
  // Creates the folder, and takes over the locks of an earlier agent.
  static Result<WriterLocks> Open(std::string folder);

  // The writer is alive for as long as some process has the result open.
  Result<Fd> Create(std::uint64_t token, pid_t process);
  // While a writer is connected, its lock need not be looked at.
  void SetConnected(std::uint64_t token, bool connected);
  void Remove(std::uint64_t token);

  bool IsAlive(std::uint64_t token);
  std::vector<std::uint64_t> Alive();
  // It has been killed, and the kernel is still taking it apart.
  bool IsDying(std::uint64_t token) const;
  // "qemu-system-x86 (pid 1234)".
  std::string Describe(std::uint64_t token) const;
  // Empty if the process cannot be seen.
  std::string ProgramOf(std::uint64_t token) const;

 private:
  struct Writer {
    pid_t process = 0;
    bool connected = false;
  };
  explicit WriterLocks(std::string folder) : folder_(std::move(folder)) {}
  std::string PathOf(std::uint64_t token) const;

  std::string folder_;
  std::map<std::uint64_t, Writer> writers_;
};

}  // namespace ark
