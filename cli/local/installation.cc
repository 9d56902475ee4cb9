#include "cli/local/installation.h"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <sstream>

namespace ark {
namespace {

namespace fs = std::filesystem;

// Relative to the folder of `ark`.
constexpr std::array<std::pair<std::string_view, std::string_view>, 13> kBuildFolders{{
    {"ark", "."},
    {"ark-libvirt", "libvirt"},
    {"ark-manager", "../manager"},
    {"ark-chunk", "../chunk-server/daemon"},
    {"ark-store", "../ark-store"},
    {"ark-agent", "../agent"},
    {"ark-ublk", "../frontends/ublk"},
    {"ark-qemu.so", "../qemu-block"},
    {"ark-emulator", "../qemu-block"},
    {"ark-nbdkit.so", "../frontends/nbdkit"},
    {"ark-fio.so", "../frontends/fio"},
    {"ark.rules.yml", "../packaging/monitoring"},
    {"ark.dashboard.json", "../packaging/monitoring"},
}};

Result<std::string> FindOwn(const std::string& file, std::string_view installed_folder) {
  std::error_code failure;
  const fs::path here = fs::read_symlink("/proc/self/exe", failure).parent_path();
  const fs::path installed = (here / installed_folder / file).lexically_normal();
  if (fs::is_regular_file(installed, failure)) return installed.string();
  // ark-libvirt is built one folder down.
  const fs::path cli = here.filename() == "libvirt" ? here.parent_path() : here;
  for (const auto& [name, folder] : kBuildFolders) {
    const fs::path built = (cli / folder / file).lexically_normal();
    if (name == file && fs::is_regular_file(built, failure)) return built.string();
  }
  return Error(
      ErrorCode::kNotFound,
      fmt::format("{} is missing; install the Ark package that has it, or run tools/install",
                  installed.string()));
}

Result<std::string> FindInPath(const std::string& program, std::string_view package) {
  const char* variable = secure_getenv("PATH");
  std::istringstream folders(
      fmt::format("{}:/usr/local/bin:/usr/bin", variable != nullptr ? variable : ""));
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::error_code failure;
    const fs::path path = fs::absolute(fs::path(folder) / program, failure);
    if (!folder.empty() && fs::is_regular_file(path, failure) && access(path.c_str(), X_OK) == 0) {
      return path.string();
    }
  }
  return Error(ErrorCode::kNotFound,
               fmt::format("{} is not in PATH; install the package {}", program, package));
}

}  // namespace

Result<std::string> FindDaemonProgram(const std::string& program) {
  if (program == "etcd") return FindInPath(program, "etcd-server");
  if (program == "qemu-storage-daemon") return FindInPath(program, "qemu-system-common");
  if (program != "nbdkit") return FindOwn(program, ".");
  ARK_TRY(FindPreload("ark-nbdkit.so"));
  return FindInPath(program, "nbdkit");
}

Result<std::string> FindPreload(const std::string& library) {
  return FindOwn(library, "../" ARK_LIBDIR "/ark");
}

Result<std::string> FindMonitoringFile(const std::string& file) {
  return FindOwn(file, "../share/ark/monitoring");
}

}  // namespace ark
