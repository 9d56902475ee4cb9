#include "proto/control/roles.h"

#include <fmt/core.h>

#include <array>

namespace ark {
namespace {

// By bit.
constexpr std::array<std::string_view, 10> kNames{
    "administrator", "hypervisor", "read-only",           "manager",         "storage", "switch",
    "etcd",          "token",      "store-administrator", "snapshot-remover"};

}  // namespace

std::string NameOf(Role roles, std::string_view separator) {
  std::string text;
  for (std::size_t bit = 0; bit < kNames.size(); ++bit) {
    if (!Overlap(roles, static_cast<Role>(1U << bit))) continue;
    if (!text.empty()) text += separator;
    text += kNames[bit];
  }
  return text.empty() ? "nobody" : text;
}

Result<Role> ParseRole(std::string_view name) {
  for (std::size_t bit = 0; bit < kNames.size(); ++bit) {
    if (kNames[bit] == name) return static_cast<Role>(1U << bit);
  }
  return Error(ErrorCode::kInvalid, fmt::format("there is no role '{}'", name));
}

}  // namespace ark
