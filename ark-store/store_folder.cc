#include "ark-store/store_folder.h"

#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "ark-store/manifest.pb.h"
#include "ark-store/twin_file.h"
#include "proto/history/store_api.h"

namespace ark {
namespace {

constexpr std::string_view kIdentityName = "ark-store";

std::string NewUuid() {
  std::random_device source;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", source(), source(), source(), source());
}

// Histories do not need the identity, so a store that has lost it is still one.
Status CheckUnidentified(Folder& folder, FolderAccess access) {
  ARK_ASSIGN(auto names, folder.List());
  if (std::ranges::any_of(names,
                          [](const auto& name) { return ParseStoreFileName(name).has_value(); })) {
    return {};
  }
  if (access == FolderAccess::kRead) {
    return Error(ErrorCode::kNotFound,
                 folder.PathOf("") + " is not a store's folder; 'ark status' shows their paths");
  }
  std::erase_if(names, [](const std::string& name) {
    return name == "lost+found" || name.starts_with(kIdentityName);
  });
  if (names.empty()) return {};
  return Error(ErrorCode::kExists,
               fmt::format("{} holds other files, such as '{}'; give a new store an empty folder",
                           folder.PathOf(""), names.front()));
}

}  // namespace

Result<StoreFolder> OpenStoreFolder(const std::string& path, FolderAccess access,
                                    const std::string& layer_path) {
  StoreOptions options{.read_only = access == FolderAccess::kRead};
  ARK_ASSIGN(options.folder, OpenFolder(path, access));
  TwinFile file(*options.folder, std::string(kIdentityName));
  const auto bytes = file.Load();
  if (!bytes.Is(ErrorCode::kNotFound) && !bytes.Is(ErrorCode::kCorrupt)) ARK_TRY(bytes);
  spb::Identity identity;
  if (!bytes || !identity.ParseFromString(*bytes)) {
    ARK_TRY(CheckUnidentified(*options.folder, access));
    identity.set_uuid(NewUuid());
  }
  if (!layer_path.empty()) identity.set_layer_folder(layer_path);
  if (!identity.layer_folder().empty()) {
    auto layers = OpenFolder(identity.layer_folder(), access);
    // A reader makes do with what the one folder holds.
    if (!options.read_only) ARK_TRY(layers);
    options.layer_folder = layers.value_or(nullptr);
  }
  const std::string updated = identity.SerializeAsString();
  if (!options.read_only && (updated != bytes.value_or("") || file.CountBadCopies() > 0)) {
    ARK_TRY(file.Save(updated));
  }
  return StoreFolder{identity.uuid(), std::move(options)};
}

}  // namespace ark
