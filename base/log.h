#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string_view>

namespace ark {

enum class LogLevel : std::uint8_t { kDebug, kInfo, kWarning, kError };
using LogSink = void (*)(LogLevel level, std::string_view message);

// Nothing is logged until a sink is set, so libark is silent inside other programs. Set it before
// starting threads.
void SetLogSink(LogSink sink);
void LogFormatted(LogLevel level, fmt::string_view format, fmt::format_args args);

template <typename... Args>
void Log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  LogFormatted(level, format, fmt::make_format_args(args...));
}

}  // namespace ark
