#include "ark-store/store_folder.h"

#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "ark-store/encryption.h"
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
    return name == "lost+found" || name.starts_with(kIdentityName) || name == "administrator.crt" ||
           name.starts_with("audit.log") || name.starts_with("refusals.log");
  });
  if (names.empty()) return {};
  return Error(ErrorCode::kExists,
               fmt::format("{} holds other files, such as '{}'; give a new store an empty folder",
                           folder.PathOf(""), names.front()));
}

// Whether there are manifests, and not one of them can be read.
bool IsGibberish(Folder& folder) {
  bool any = false;
  for (const std::string& name : folder.List().value_or(std::vector<std::string>())) {
    const auto file = ParseStoreFileName(name);
    if (!file || file->table != 0) continue;
    if (!TwinFile(folder, ManifestName(file->key)).Load().Is(ErrorCode::kCorrupt)) return false;
    any = true;
  }
  return any;
}

// A store without an identity takes whatever key it is given.
Result<std::optional<StoreKey>> FindKey(const std::string& path, const std::string& key_file,
                                        bool identified, FolderAccess access,
                                        spb::Identity& identity) {
  const std::string wanted = identity.key_fingerprint();
  if (wanted.empty() && identified && access == FolderAccess::kOwn && !key_file.empty()) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("the store in {} was made without a key, and cannot get one; add a "
                             "new store with the key, and drain this one",
                             path));
  }
  if (wanted.empty() && (identified || key_file.empty())) return std::optional<StoreKey>();
  if (!key_file.empty()) identity.set_key_file(key_file);
  const auto key = StoreKey::Load(identity.key_file());
  if (!key && wanted.empty()) return key.error();
  if (!key || (!wanted.empty() && key->Fingerprint() != wanted)) {
    return Error(ErrorCode::kDenied,
                 fmt::format("the store in {} is encrypted with the key {}, but {}; name the file "
                             "of that key with --key-file",
                             path, wanted,
                             key ? fmt::format("{} holds another key, {}", identity.key_file(),
                                               key->Fingerprint())
                                 : key.error().message()));
  }
  identity.set_key_fingerprint(key->Fingerprint());
  return std::optional(*key);
}

}  // namespace

Result<StoreFolder> OpenStoreFolder(const std::string& path, FolderAccess access,
                                    const StorePaths& given) {
  StoreOptions options{.read_only = access == FolderAccess::kRead};
  ARK_ASSIGN(options.folder, OpenFolder(path, access));
  const std::shared_ptr<Folder> plain = options.folder;
  TwinFile file(*plain, std::string(kIdentityName));
  const auto bytes = file.Load();
  if (!bytes.Is(ErrorCode::kNotFound) && !bytes.Is(ErrorCode::kCorrupt)) ARK_TRY(bytes);
  spb::Identity identity;
  const bool identified = bytes && identity.ParseFromString(*bytes);
  if (!identified) {
    ARK_TRY(CheckUnidentified(*options.folder, access));
    identity.set_uuid(NewUuid());
  }
  ARK_ASSIGN(const auto key, FindKey(path, given.key_file, identified, access, identity));
  if (key) options.folder = EncryptFolder(plain, *key);
  if (!identified && IsGibberish(*options.folder)) {
    return Error(ErrorCode::kCorrupt,
                 fmt::format("nothing in {} can be read; if the store is encrypted, name the right "
                             "key with --key-file",
                             path));
  }
  if (!given.layer_folder.empty()) identity.set_layer_folder(given.layer_folder);
  if (!identity.layer_folder().empty()) {
    auto layers = OpenFolder(identity.layer_folder(), access);
    // A reader makes do with what the one folder holds.
    if (!options.read_only) ARK_TRY(layers);
    options.layer_folder = layers.value_or(nullptr);
    if (key && layers) options.layer_folder = EncryptFolder(*layers, *key);
  }
  const std::string updated = identity.SerializeAsString();
  if (!options.read_only && (updated != bytes.value_or("") || file.CountBadCopies() > 0)) {
    ARK_TRY(file.Save(updated));
  }
  return StoreFolder{identity.uuid(), key.has_value(), std::move(options)};
}

}  // namespace ark
