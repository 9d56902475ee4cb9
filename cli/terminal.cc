#include "cli/terminal.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>

#include "base/text/quantities.h"

namespace ark {
namespace {

constexpr Duration kRedrawInterval = 100ms;
constexpr std::size_t kRateSamples = 50;
constexpr std::size_t kBarColumns = 20;

std::atomic<int> caught_signal{0};

void OnSignal(int number) { caught_signal = number; }

}  // namespace

std::string FormatTable(const Table& rows) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) line += fmt::format("{:<{}}  ", row[i], widths[i]);
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

std::string FormatListing(const Table& rows) { return rows.size() > 1 ? FormatTable(rows) : ""; }

std::size_t TerminalColumns(int fd) {
  winsize size{};
  return ioctl(fd, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

ProgressBar::ProgressBar(std::string label)
    : label_(std::move(label)), visible_(isatty(STDERR_FILENO) != 0) {}

void ProgressBar::Erase() {
  if (drawn_) (void)std::fputs("\r\x1b[K", stderr);
  drawn_ = false;
}

void ProgressBar::Update(std::uint64_t done_bytes, std::uint64_t total_bytes) {
  if (!visible_ || total_bytes == 0) return;
  const BootTime now = SystemClock().Now();
  if (!samples_.empty() && now - samples_.back().first < kRedrawInterval) return;
  done_bytes = std::min(done_bytes, total_bytes);
  if (!samples_.empty() && done_bytes < samples_.back().second) samples_.clear();
  samples_.emplace_back(now, done_bytes);
  if (samples_.size() > kRateSamples) samples_.pop_front();

  using Seconds = std::chrono::duration<double>;
  const auto& [since, done_then] = samples_.front();
  const double elapsed = Seconds(now - since).count();
  const double rate = elapsed > 0 ? static_cast<double>(done_bytes - done_then) / elapsed : 0;
  std::string eta = "?";
  if (rate > 0) {
    const Seconds left(static_cast<double>(total_bytes - done_bytes) / rate);
    if (left < std::chrono::years(1))
      eta = FormatRoughDuration(std::chrono::ceil<std::chrono::seconds>(left));
  }
  const std::string bar(done_bytes * kBarColumns / total_bytes, '#');
  Draw(fmt::format("{} [{:<{}}] {:3}% of {}  {}  ETA {}", label_, bar, kBarColumns,
                   done_bytes * 100 / total_bytes, FormatSize(total_bytes),
                   FormatRate(static_cast<std::uint64_t>(rate)), eta));
}

void ProgressBar::Say(const std::string& text) {
  if (visible_) Draw(fmt::format("{}: {}", label_, text));
}

void ProgressBar::Draw(std::string line) {
  // A line that wraps cannot be drawn over.
  line.resize(std::min(line.size(), TerminalColumns(STDERR_FILENO) - 1));
  (void)std::fputs(fmt::format("\r{}\x1b[K", line).c_str(), stderr);
  drawn_ = true;
}

void CatchInterrupts() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    // As under nohup.
    if (number == SIGHUP && sigaction(number, nullptr, &action) == 0 &&
        action.sa_handler == SIG_IGN)
      continue;
    action.sa_handler = OnSignal;
    action.sa_flags = static_cast<int>(SA_RESETHAND);
    sigaction(number, &action, nullptr);
  }
  (void)std::signal(SIGPIPE, SIG_IGN);
  (void)std::signal(SIGXFSZ, SIG_IGN);
}

bool Interrupted() { return caught_signal != 0; }

void DieIfInterrupted() {
  if (Interrupted()) (void)std::raise(caught_signal);
}

}  // namespace ark
