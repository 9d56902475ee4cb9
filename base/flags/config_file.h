#pragma once

// A TOML file whose keys are a daemon's options; see docs/configuration.md.

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/flags/manual.h"
#include "base/result.h"

namespace ark {

// A key's value, as the words that would follow its option. A flag that is false has none.
struct Setting {
  std::vector<std::string> words;
  std::uint32_t line = 0;
};
// By the option's name, with its dashes.
using Settings = std::map<std::string, Setting>;

struct ConfigFile {
  Settings common;
  std::map<std::string, Settings> tables;
};

// Checks that every key is one of `options` and has the shape of value that it takes. Every failure
// starts with "PATH:LINE: ". Tables are refused unless `with_tables`.
Result<ConfigFile> ParseConfig(std::string_view text, const std::string& path,
                               const std::vector<ManualParameter>& options, bool with_tables);
Result<ConfigFile> ReadConfig(const std::string& path, const std::vector<ManualParameter>& options,
                              bool with_tables);

// Every option with its help. Those in `given` are set, and the others commented out.
std::string FormatConfig(const std::vector<ManualParameter>& options, const Settings& given);

// The one of `names`, which must not be empty, that `typed` was most likely meant to be.
std::string Nearest(std::string_view typed, const std::vector<std::string>& names);

}  // namespace ark
