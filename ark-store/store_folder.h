#pragma once

#include <string>

#include "ark-store/shelf.h"

namespace ark {

struct StoreFolder {
  std::string uuid;
  bool encrypted = false;
  StoreOptions options;  // With the folders, and whether they are read-only.
};

// Absolute paths. One that is empty stays as the store remembers it.
struct StorePaths {
  std::string layer_folder{};
  std::string key_file{};
};

// Opens a store's folder, and the folder for its layers. With kOwn, an empty or missing folder
// becomes a new store, which is encrypted for life if there is a key, and `given` is remembered.
Result<StoreFolder> OpenStoreFolder(const std::string& path, FolderAccess access,
                                    const StorePaths& given = {});

}  // namespace ark
