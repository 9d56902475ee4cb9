#include "base/log.h"

namespace ark {
namespace {
LogSink current_sink = nullptr;
}  // namespace

void SetLogSink(LogSink sink) { current_sink = sink; }

void LogFormatted(LogLevel level, fmt::string_view format, fmt::format_args args) {
  if (current_sink != nullptr) current_sink(level, fmt::vformat(format, args));
}

}  // namespace ark
