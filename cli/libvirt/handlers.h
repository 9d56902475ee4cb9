#pragma once

// The commands inside ark-libvirt, and what they share.

#include <string>
#include <vector>

#include "cli/command.h"
#include "libvirt-hooks/cluster.h"
#include "libvirt-hooks/hypervisor.h"

namespace ark::virt {

Status Setup(Invocation& call);
Status PrintDisk(Invocation& call);
Status Adopt(Invocation& call);
Status Snapshot(Invocation& call);
Status Freeze(Invocation& call);
Status ListSnapshots(Invocation& call);
Status Revert(Invocation& call);
Status Restore(Invocation& call);

// The domain that the parameters DOMAIN and --connect name.
struct Guest {
  static Result<Guest> Find(Invocation& call);

  std::string name;
  Connection connection;
  Domain domain;
  Element definition;
  bool active = false;
};

// Runs `ark WORDS...` with our standard error, for its progress bar and its complaint, and returns
// its JSON answer. Of `options`, those that this command was given are passed on.
Result<Json> RunArk(Invocation& call, std::vector<std::string> words,
                    const std::vector<std::string>& options = {});

// Removes the volumes that a command has made, unless it gets to the end.
class NewVolumes {
 public:
  explicit NewVolumes(Invocation& call) : call_(call) {}
  NewVolumes(const NewVolumes&) = delete;
  NewVolumes& operator=(const NewVolumes&) = delete;
  ~NewVolumes();

  // The name for a domain's disk, if no volume has it.
  Result<std::string> Choose(const std::string& domain, const std::string& target) const;
  void Add(const std::string& name) { made_.push_back(name); }
  Names Keep() { return std::exchange(made_, {}); }

 private:
  Invocation& call_;
  Names made_;
};

// Puts the definition and its files in the ledger as of now, and returns the group's name.
Result<std::string> SaveDefinition(const std::string& ark_dir, const Element& definition);

}  // namespace ark::virt
