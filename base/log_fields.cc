#include "base/log_fields.h"

#include <fmt/core.h>

#include "base/text/json.h"

namespace ark {

std::string LogFields(std::string_view message) {
  std::string fields = "\"message\":" + Json(message).Dump();
  for (const std::string_view kind : {"volume", "store", "device", "agent", "pool"}) {
    const std::string opening = fmt::format("{} '", kind);
    std::size_t at = message.find(opening);
    // Not the end of a longer word, such as "restore" or "spool".
    while (at != std::string_view::npos && at > 0 && message[at - 1] != ' ') {
      at = message.find(opening, at + 1);
    }
    if (at == std::string_view::npos) continue;
    const std::string_view rest = message.substr(at + opening.size());
    const std::size_t length = rest.find('\'');
    if (length == std::string_view::npos) continue;
    fields += fmt::format(",\"{}\":{}", kind, Json(rest.substr(0, length)).Dump());
  }
  return fields;
}

}  // namespace ark
