#pragma once

// A daemon's command line. Whatever option it adds to its CLI::App is thereby also a key of its
// configuration file, a part of its manual page and a completion. So that an error can name the
// file's line, an option checks its value while it is parsed, and not afterwards.
// configurable(false) keeps an option out of the file.

#include <sys/types.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <optional>
#include <string>
#include <vector>

namespace ark {

// Adds --version, --config, --check-config and --print-config, and parses. Returns the status to
// exit with, or nothing if the daemon is to run. With `table_option`, the file may have a table for
// each value of that option.
std::optional<int> ParseDaemonFlags(CLI::App& app, int argc, char** argv,
                                    const CLI::Option* table_option = nullptr);

// An option whose text `parse`, which returns a Result, turns into `target`.
template <typename Target, typename Parse>
CLI::Option* AddParsed(CLI::App& app, const std::string& flag, Target& target, Parse parse,
                       const std::string& help) {
  const auto store = [flag, &target, parse](const std::string& text) {
    const auto value = parse(text);
    if (!value) throw CLI::ValidationError(flag, value.error().message());
    target = *value;
  };
  return app.add_option_function<std::string>(flag, store, help);
}

// HOST:PORT. What `target` holds is the default.
CLI::Option* AddAddress(CLI::App& app, const std::string& flag, std::string& target,
                        const std::string& help);
// Several, with commas between them or a flag for each.
CLI::Option* AddAddresses(CLI::App& app, const std::string& flag, std::vector<std::string>& target,
                          const std::string& help);
// Users, by name or number.
CLI::Option* AddUsers(CLI::App& app, const std::string& flag, std::vector<uid_t>& target,
                      const std::string& help);

std::string ThisHostName();

}  // namespace ark
