#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ark::ceph {

// Names in the namespace of which at least one falls in each of a pool's placement groups.
std::vector<std::string> NamesInEveryGroup(std::string_view space, std::uint32_t groups);

}  // namespace ark::ceph
