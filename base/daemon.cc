#include "base/daemon.h"

#include <malloc.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <sys/resource.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "base/log.h"

namespace ark {
namespace {

// Never destroyed: other threads may still log while the process exits.
spdlog::logger* logger = nullptr;

void Write(LogLevel level, std::string_view message) {
  constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                               spdlog::level::err};
  logger->log(kLevels.at(static_cast<std::size_t>(level)), message);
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
  logger = new spdlog::logger(name, std::make_shared<spdlog::sinks::stderr_sink_mt>());
  if (const char* level = std::getenv("ARK_LOG")) logger->set_level(spdlog::level::from_str(level));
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

void WaitForTermination() {
  const sigset_t signals = TerminationSignals();
  int received = 0;
  sigwait(&signals, &received);
}

}  // namespace ark
