#pragma once

// What commands show to a person: tables, a progress bar, and the answer to Ctrl-C.

#include <cstdint>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"

namespace ark {

// Aligned columns. The first row is the heading, if there is to be one.
using Table = std::vector<std::vector<std::string>>;
std::string FormatTable(const Table& rows);
// The same, but nothing if there is only a heading.
std::string FormatListing(const Table& rows);

// Of the terminal on `fd`, or 80.
std::size_t TerminalColumns(int fd);

// One line on stderr with rate and ETA, if that is a terminal. It is erased when destroyed.
class ProgressBar {
 public:
  explicit ProgressBar(std::string label);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Erase(); }

  // Cheap enough to call for every piece of work.
  void Update(std::uint64_t done_bytes, std::uint64_t total_bytes);
  // For work that has no measure, or has stopped: shows `text` in place of the bar.
  void Say(const std::string& text);
  void Erase();

 private:
  void Draw(std::string line);

  std::string label_;
  bool visible_;
  bool drawn_ = false;
  std::deque<std::pair<BootTime, std::uint64_t>> samples_;  // The rate is that of the last seconds.
};

// From now on SIGINT, SIGTERM and SIGHUP only make Interrupted() true and break blocking calls, so
// that the command can clean up and fail; a second one kills. SIGPIPE and SIGXFSZ become errors.
void CatchInterrupts();
bool Interrupted();
// Dies of the signal that was caught, so that a calling shell script stops too.
void DieIfInterrupted();

}  // namespace ark
