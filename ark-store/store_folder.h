#pragma once

#include <string>

#include "ark-store/shelf.h"

namespace ark {

struct StoreFolder {
  std::string uuid;
  StoreOptions options;  // With the folders, and whether they are read-only.
};

// Opens a store's folder, and the folder for its layers that it names. With kOwn, an empty or
// missing folder becomes a new store, and `layer_path` replaces that name unless it is empty.
Result<StoreFolder> OpenStoreFolder(const std::string& path, FolderAccess access,
                                    const std::string& layer_path = {});

}  // namespace ark
