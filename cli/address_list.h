#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/text/ascii.h"

namespace ark {

// Each of `lists` may have commas or spaces between its addresses.
inline std::vector<std::string> SplitAddresses(const std::vector<std::string>& lists) {
  const auto separates = [](char c) { return c == ',' || IsSpace(c); };
  std::vector<std::string> addresses;
  for (std::string_view list : lists) {
    for (TakeWhile(list, separates); !list.empty(); TakeWhile(list, separates)) {
      addresses.emplace_back(TakeWhile(list, std::not_fn(separates)));
    }
  }
  return addresses;
}

}  // namespace ark
