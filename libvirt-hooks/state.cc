#include "libvirt-hooks/state.h"

#include <fmt/core.h>
#include <glib.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "libvirt-hooks/domain_xml.h"

namespace ark::virt {
namespace {

Error Take(GError* failure) {
  const bool missing = g_error_matches(failure, G_FILE_ERROR, G_FILE_ERROR_NOENT) != 0;
  Error error(missing ? ErrorCode::kNotFound : ErrorCode::kIo, failure->message);
  g_error_free(failure);
  return error;
}

// The path of each field that is a file.
Fields FilesOf(const Element& domain) {
  Fields files;
  const std::string nvram = domain.Text("os/nvram[not(source)] | os/nvram/source/@file");
  if (!nvram.empty()) files["nvram"] = nvram;
  const std::string uuid = domain.Text("uuid");
  if (domain.First("devices/tpm/backend[@type='emulator']") &&
      g_uuid_string_is_valid(uuid.c_str()) != 0) {
    // No call of libvirt's tells this folder.
    const std::string folder = geteuid() == 0
                                   ? "/var/lib/libvirt/swtpm"
                                   : std::string(g_get_user_config_dir()) + "/libvirt/qemu/swtpm";
    files["tpm2"] = fmt::format("{}/{}/tpm2/tpm2-00.permall", folder, uuid);
    files["tpm1.2"] = fmt::format("{}/{}/tpm1.2/tpm-00.permall", folder, uuid);
  }
  return files;
}

Names FormerDisks(const std::string& ark_dir, const Ledger& ledger) {
  const std::optional<Element> domain = LastDefinition(ledger);
  return domain ? NamesOf(GuestDisksOf(*domain, ark_dir)) : Names();
}

}  // namespace

Result<Fields> CaptureState(const Element& domain) {
  Fields state{{"xml", domain.Dump()}};
  for (const auto& [field, path] : FilesOf(domain)) {
    Result<std::string> contents = ReadFile(path);
    if (contents.Is(ErrorCode::kNotFound)) continue;
    ARK_ASSIGN(state[field], std::move(contents));
  }
  return state;
}

Result<Element> DefinitionIn(const Fields& state) {
  return Element::Parse(state.contains("xml") ? state.at("xml") : "", "domain");
}

std::optional<Element> LastDefinition(const Ledger& ledger) {
  const std::vector<const Record*> states = ledger.States();
  if (states.empty()) return std::nullopt;
  const Result<Element> domain = DefinitionIn(states.back()->Unpack().value_or(Fields()));
  return domain ? std::optional(*domain) : std::nullopt;
}

Status InstallFiles(const Element& domain, const Fields& state) {
  for (const auto& [field, path] : FilesOf(domain)) {
    if (state.contains(field)) ARK_TRY(ReplaceFile(path, state.at(field), 0600));
  }
  return {};
}

Names StateFilesOf(const Element& domain) {
  Names paths;
  for (const auto& [field, path] : FilesOf(domain)) paths.push_back(path);
  return paths;
}

Result<std::string> RecordState(const std::string& ark_dir, Ledger& ledger, const Fields& state,
                                WallTime time) {
  ARK_ASSIGN(const Element domain, DefinitionIn(state));
  // The group comes first: only the ledger's last state tells which disks have left it.
  Result<std::string> group =
      Regroup(ark_dir, ArkNameOf(domain.Text("name")), NamesOf(GuestDisksOf(domain, ark_dir)),
              FormerDisks(ark_dir, ledger));
  ARK_TRY(ledger.AddState(time, state));
  return group;
}

std::string IdentityOf(const std::string& path) {
  struct stat facts{};
  if (stat(path.c_str(), &facts) != 0) return "";
  return fmt::format("{} {}.{:09}", facts.st_size, facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec);
}

Result<std::string> ReadFile(const std::string& path) {
  gchar* bytes = nullptr;
  gsize length = 0;
  GError* failure = nullptr;
  if (g_file_get_contents(path.c_str(), &bytes, &length, &failure) == 0) return Take(failure);
  std::string contents(bytes, length);
  g_free(bytes);
  return contents;
}

Status ReplaceFile(const std::string& path, const std::string& contents, int mode) {
  const std::string folder = std::filesystem::path(path).parent_path();
  // QEMU and swtpm run as other users, and libvirt gives them the file but not the way to it.
  if (g_mkdir_with_parents(folder.c_str(), 0711) != 0) return Error::FromErrno(errno, folder);
  struct stat old{};
  const bool replaces = stat(path.c_str(), &old) == 0;
  GError* failure = nullptr;
  const auto flags = G_FILE_SET_CONTENTS_CONSISTENT | G_FILE_SET_CONTENTS_DURABLE;
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): they are flags.
  if (g_file_set_contents_full(path.c_str(), contents.data(), std::ssize(contents),
                               static_cast<GFileSetContentsFlags>(flags), mode, &failure) == 0) {
    return Take(failure);
  }
  if (chmod(path.c_str(), mode) != 0 ||
      (replaces && chown(path.c_str(), old.st_uid, old.st_gid) != 0)) {
    return Error::FromErrno(errno, path);
  }
  return {};
}

}  // namespace ark::virt
