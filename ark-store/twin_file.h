#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ark-store/files.h"

namespace ark {

// A small value in two files, NAME-a and NAME-b, that are overwritten one after the other. One of
// them is whole after any crash, and at rest each is a spare for the other. Not thread-safe.
class TwinFile {
 public:
  TwinFile(Folder& folder, std::string name) : folder_(folder), name_(std::move(name)) {}

  // The newest whole copy. kNotFound if the first Save() never got anywhere.
  Result<std::string> Load();
  // After a failure, either this value or the last one may be loaded.
  Status Save(const std::string& value);
  // How many of the two files do not hold what was last loaded or saved.
  int CountBadCopies();
  Status Remove();

 private:
  struct Copy {
    std::uint64_t generation;
    std::string value;
  };
  std::string NameOf(int copy) const { return name_ + (copy == 0 ? "-a" : "-b"); }
  Result<Copy> Read(int copy);
  Status Write(int copy, const std::string& bytes);

  Folder& folder_;
  std::string name_;
  std::uint64_t generation_ = 0;
  int first_ = 0;  // The copy to write first: the other is known to be whole, if either is.
};

}  // namespace ark
