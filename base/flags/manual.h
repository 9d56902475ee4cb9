#pragma once

// A program's command line as data. Its manual page and its shell completions are both made from
// this, and this from the definitions that parse it, so neither can go stale.

#include <functional>
#include <string>
#include <vector>

namespace ark {

struct ManualParameter {
  std::string name;     // "--timeout", or "NAME" for a positional one.
  std::string value{};  // "SECONDS", or the choices as "raw|qcow2". Empty for a flag.
  std::string help{};
  std::string fallback{};
  bool required = false;
  bool repeated = false;
  bool names_volume = false;
  bool is_program = false;  // It and all that follows belong to another program.

  bool is_option() const { return name.starts_with('-'); }
};

struct ManualCommand {
  std::string name;  // "snapshot create"
  std::string summary{};
  std::string heading{};
  std::vector<ManualParameter> parameters{};
};

struct ManualTopic {
  std::string title;
  std::string text;  // A line for each paragraph.
};

struct Manual {
  std::string program;
  int section = 1;
  std::string summary{};
  std::vector<ManualParameter> options{};  // Those that every command takes.
  std::vector<ManualCommand> commands{};
  std::vector<ManualTopic> topics{};
};

// In roff, for man(1).
std::string FormatManPage(const Manual& manual);

// What the last of `words` may become, as lines of "WORD\tDESCRIPTION". `words` leaves out the
// program's name. Where there is nothing, the shells offer files.
std::string Complete(const Manual& manual, const std::vector<std::string>& words,
                     const std::function<std::vector<std::string>()>& volumes = {});

}  // namespace ark
