#pragma once

// Stores that are read straight from their folders, with no daemon.

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/result.h"
#include "proto/history/history.h"
#include "restore/copy.h"

namespace ark {

class Store;

// A store's address, for points and for mending, is its folder's path.
class StoreFolders {
 public:
  // One that cannot be opened is noted and left out, unless none can. With `mend`, those that no
  // daemon owns are opened for writing.
  static Result<StoreFolders> Open(const std::vector<std::string>& paths,
                                   const std::string& key_file, bool mend);

  std::map<std::string, std::shared_ptr<StoreApi>> ByAddress() const;
  HistoryClient History() const;
  // What is damaged in one store is read from another.
  Result<std::unique_ptr<CopySource>> OpenPoint(const PointDescriptor& point) const;

 private:
  std::map<std::string, std::shared_ptr<Store>> stores_;
};

}  // namespace ark
