#pragma once

// Where a volume or point is served over vhost-user.

#include <string>
#include <string_view>

namespace ark::vhost {

inline constexpr std::string_view kFolderName = "vhost-user";
inline constexpr std::string_view kSocketSuffix = ".sock";

inline std::string FolderOf(const std::string& ark_dir) {
  return ark_dir + "/" + std::string(kFolderName);
}
inline std::string SocketPath(const std::string& ark_dir, const std::string& name) {
  return FolderOf(ark_dir) + "/" + name + std::string(kSocketSuffix);
}

}  // namespace ark::vhost
