#include "base/daemon.h"

#include <fmt/core.h>
#include <malloc.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <sys/resource.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>

#include "base/log.h"
#include "base/log_fields.h"
#include "base/text/json.h"

namespace ark {
namespace {

constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                             spdlog::level::err};

struct Logging {
  explicit Logging(const std::string& name)
      : logger(name, std::make_shared<spdlog::sinks::stderr_sink_mt>()) {}

  void Collect(Scrape& scrape) const {
    for (const auto& [name, level] :
         {std::pair("warning", LogLevel::kWarning), std::pair("error", LogLevel::kError)}) {
      scrape.Counter("ark_log_messages_total", "Warnings and errors that were logged.",
                     counts.at(static_cast<std::size_t>(level)).load(), {{"level", name}});
    }
  }

  spdlog::logger logger;
  std::string json_origin;  // The members that name this daemon. Empty for lines of text.
  std::array<std::atomic<std::uint64_t>, kLevels.size()> counts{};
  MetricsSource source{[this](Scrape& scrape) { Collect(scrape); }};
};

// Never destroyed: other threads may still log while the process exits.
Logging* logging = nullptr;

void Write(LogLevel level, std::string_view message) {
  const auto index = static_cast<std::size_t>(level);
  ++logging->counts.at(index);
  if (!logging->logger.should_log(kLevels.at(index))) return;
  if (logging->json_origin.empty()) return logging->logger.log(kLevels.at(index), message);
  logging->logger.log(kLevels.at(index), logging->json_origin + LogFields(message));
}

Status SetLogFormat(std::string format, const std::string& program, const std::string& name) {
  if (const char* variable = std::getenv("ARK_LOG_FORMAT"); format.empty() && variable != nullptr) {
    format = variable;
  }
  if (format.empty() || format == "text") return {};
  if (format != "json") {
    return Error(ErrorCode::kInvalid,
                 fmt::format("ARK_LOG_FORMAT is '{}'; set it to 'text' or 'json'", format));
  }
  logging->json_origin =
      fmt::format(R"("daemon":{},"name":{},)", Json(program).Dump(), Json(name).Dump());
  logging->logger.set_pattern(R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l","pid":%P,%v})",
                              spdlog::pattern_time_type::utc);
  return {};
}

sigset_t TerminationSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

}  // namespace

void InitDaemon(const std::string& name) {
  logging = new Logging(name);
  if (const char* variable = std::getenv("ARK_LOG")) {
    // spdlog takes any other word for "off", and `ARK_LOG=1 ark up` must not silence the daemons.
    const auto level = spdlog::level::from_str(variable);
    if (level != spdlog::level::off || std::string_view(variable) == "off") {
      logging->logger.set_level(level);
    }
  }
  SetLogSink(Write);

  // Batches of a few MiB come and go all the time. By default each would be mapped anew, and its
  // page faults cost more than copying it. Few arenas bound what is kept instead.
  mallopt(M_MMAP_THRESHOLD, 16 << 20);
  mallopt(M_TRIM_THRESHOLD, 32 << 20);
  mallopt(M_ARENA_MAX, 2);

  (void)std::signal(SIGPIPE, SIG_IGN);
  const sigset_t signals = TerminationSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

Status StartMonitoring(const Monitoring& monitoring, const std::string& program, std::string name) {
  if (name.empty()) name = program;
  ARK_TRY(SetLogFormat(monitoring.log_format, program, name));
  return ServeMetrics(monitoring.metrics, program, name);
}

void WaitForTermination() {
  const sigset_t signals = TerminationSignals();
  int received = 0;
  sigwait(&signals, &received);
}

}  // namespace ark
