// The command is picked here, and CLI11 parses only that command's parameters. Its own subcommands
// would take a volume named "ls" for one, and would reach into the command line after `ark exec`.

#include "cli/command_line.h"

#include <fmt/core.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <array>

#include "base/text/quantities.h"

namespace ark {
namespace {

using Kind = Parameter::Kind;
using Words = std::vector<std::string>;

constexpr std::array<std::string_view, 5> kHeadings{"A cluster on this machine", "Volumes",
                                                    "Images and restores", "History", "Operations"};
constexpr const char* kVersion = "ark " ARK_VERSION "\n";

Error Wrong(std::string message) { return {ErrorCode::kInvalid, std::move(message)}; }

bool IsOption(std::string_view word) { return word.size() > 1 && word[0] == '-'; }
bool IsHelp(std::string_view word) { return word == "--help" || word == "-h"; }
bool IsStoreDir(std::string_view word) {
  return word == "--store-dir" || word.starts_with("--store-dir=");
}

// The first word that is neither a global option nor the value of one.
Words::iterator SkipGlobals(Words& words) {
  auto word = words.begin();
  while (word != words.end() && (*word == "--json" || *word == "--yes" || *word == "-y" ||
                                 IsHelp(*word) || IsStoreDir(*word))) {
    word += *word == "--store-dir" && word + 1 != words.end() ? 2 : 1;
  }
  return word;
}

std::string Canonical(const std::string& word) {
  if (word == "list") return "ls";
  if (word == "remove" || word == "delete") return "rm";
  return word;
}

bool IsBelow(const Command& command, const std::string& family) {
  return family.empty() || command.name.starts_with(family + " ");
}

std::string Overview(const CommandList& commands, const std::string& family) {
  std::string text = fmt::format("Usage: ark {}COMMAND [--json] [--yes] ...\n",
                                 family.empty() ? "" : family + " ");
  std::string_view heading;
  for (const auto& [section, command] : commands) {
    if (!IsBelow(command, family)) continue;
    const std::string_view next = kHeadings.at(static_cast<std::size_t>(section));
    if (std::exchange(heading, next) != next) text += fmt::format("\n{}:\n", heading);
    const std::string name = (command.on_store_dirs ? "--store-dir DIR " : "") + command.name;
    text += fmt::format("  {:<26}{}\n", name, command.summary);
  }
  return text +
         "\nA POINT is VOLUME@WHEN: db@latest, db@14:03:07, db@-90s, db@SNAPSHOT.\n"
         "ARK_DIR names the cluster's folder. 'ark COMMAND --help' describes a command.\n";
}

// Removes the words that name a command or a family of them, and returns that name.
std::string TakeName(const CommandList& commands, Words& words) {
  std::string name;
  for (auto word = SkipGlobals(words); word != words.end(); word = SkipGlobals(words)) {
    const std::string longer = (name.empty() ? "" : name + " ") + Canonical(*word);
    if (std::ranges::none_of(commands,
                             [&](const auto& entry) {
                               return entry.second.name == longer || IsBelow(entry.second, longer);
                             }) ||
        longer.empty()) {
      break;
    }
    name = longer;
    words.erase(word);
  }
  return name;
}

// Removes the command line that a kProgram parameter stands for.
Words TakeProgram(const Command& command, Words& words) {
  const auto count = [&](Kind kind) {
    return std::ranges::count(command.parameters, kind, &Parameter::kind);
  };
  if (count(Kind::kProgram) == 0) return {};
  const auto first =
      command.parameters.size() == 1 ? SkipGlobals(words) : std::ranges::find(words, "--");
  if (first == words.end() || (IsOption(*first) && *first != "--")) return {};
  Words program(first + (*first == "--" ? 1 : 0), words.end());
  words.erase(first, words.end());
  return program;
}

const Command* Find(const CommandList& commands, const std::string& name, bool on_store_dirs) {
  const Command* found = nullptr;
  for (const auto& [section, command] : commands) {
    if (command.name != name) continue;
    if (found == nullptr || command.on_store_dirs == on_store_dirs) found = &command;
  }
  return found;
}

CLI::Option* Declare(CLI::App& app, const Parameter& parameter) {
  const std::string spelling = parameter.name == "--yes" ? "-y,--yes" : parameter.name;
  if (parameter.kind == Kind::kFlag) {
    return app.add_flag(spelling, parameter.help)->disable_flag_override();
  }
  CLI::Option* option = app.add_option(spelling, CLI::callback_t{}, parameter.help);
  option->type_name(parameter.value_name)->default_str(parameter.fallback);
  if (parameter.kind == Kind::kOptions) option->take_all();
  if (parameter.kind == Kind::kArguments || parameter.kind == Kind::kProgram) {
    option->expected(1, -1)->allow_extra_args()->take_all();
  }
  return option->required(parameter.required && parameter.kind != Kind::kProgram);
}

// --store-dir is last.
std::vector<Parameter> GlobalParameters() {
  return {Flag("--json", "Answer in JSON"), Flag("--yes", "Do not ask before destroying data"),
          RepeatedOption("--store-dir", "DIR", "A store's folder; one flag for each")};
}

ManualParameter Describe(const Parameter& parameter) {
  const bool volume = parameter.name.starts_with("NAME") || parameter.name == "POINT";
  return {.name = parameter.name,
          .value = parameter.value_name,
          .help = parameter.help,
          .fallback = parameter.fallback,
          .required = parameter.required,
          .repeated = parameter.kind == Kind::kArguments || parameter.kind == Kind::kOptions ||
                      parameter.kind == Kind::kProgram,
          .names_volume = volume,
          .is_program = parameter.kind == Kind::kProgram};
}

Result<CommandLine> ParseParameters(const Command& command, Words words) {
  const Words program = TakeProgram(command, words);
  std::vector<Parameter> parameters = command.parameters;
  for (const Parameter& global : GlobalParameters()) parameters.push_back(global);

  const auto wrong = [&command](std::string_view reason) {
    return Wrong(fmt::format("{0}: {1}; see 'ark {0} --help'", command.name, reason));
  };
  CLI::App app(command.summary, "ark " + command.name);
  std::vector<CLI::Option*> options;
  try {
    for (const Parameter& parameter : parameters) options.push_back(Declare(app, parameter));
    if (!command.on_store_dirs) options.back()->group("");
    app.set_version_flag("--version", kVersion)->group("");
    std::ranges::reverse(words);
    app.parse(words);
  } catch (const CLI::CallForHelp&) {
    return CommandLine{.help = app.help()};
  } catch (const CLI::CallForVersion&) {
    return CommandLine{.help = kVersion};
  } catch (const CLI::Error& error) {
    return wrong(error.what());
  }

  CommandLine line{.command = &command};
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i];
    Words given = options[i]->results();
    if (parameter.kind == Kind::kProgram) {
      if (!given.empty()) return wrong(fmt::format("put -- before {}", parameter.name));
      if (program.empty() && parameter.required) return wrong(parameter.name + " is required");
      given = program;
    }
    line.values[parameter.name] = {std::move(given), parameter.fallback};
  }
  if (line.values["--store-dir"].words.empty() == command.on_store_dirs) {
    return wrong(command.on_store_dirs ? "--store-dir is required"
                                       : "it needs a running cluster, and takes no --store-dir");
  }
  return line;
}

}  // namespace

Result<CommandLine> ParseCommandLine(const CommandList& commands, std::vector<std::string> words) {
  if (const auto first = SkipGlobals(words); first != words.end()) {
    if (*first == "--version" || *first == "version") {
      return CommandLine{.help = kVersion};
    }
    if (*first == "help") *first = "--help";
  }
  const std::string name = TakeName(commands, words);
  const bool on_store_dirs = std::any_of(words.begin(), std::ranges::find(words, "--"), IsStoreDir);
  if (const Command* command = Find(commands, name, on_store_dirs)) {
    return ParseParameters(*command, std::move(words));
  }
  const std::string prefix = name.empty() ? "" : name + " ";
  if (const auto word = SkipGlobals(words); word != words.end()) {
    if (*word == "--version") return CommandLine{.help = kVersion};
    return Wrong(fmt::format("unknown {} {}; see 'ark {}--help'",
                             IsOption(*word) ? "option" : "command", Quote(prefix + *word),
                             prefix));
  }
  const std::string overview = Overview(commands, name);
  if (std::ranges::any_of(words, IsHelp)) return CommandLine{.help = overview};
  return Wrong("a command is required\n" + overview);
}

Manual DescribeCommands(const CommandList& commands) {
  Manual manual{.program = "ark",
                .summary = "replicated disks for QEMU that can be restored to any past second"};
  for (const Parameter& global : GlobalParameters()) manual.options.push_back(Describe(global));
  manual.options.push_back({.name = "--help", .help = "Describe the command"});
  manual.options.push_back({.name = "--version", .help = "Print the version"});
  for (const auto& [section, command] : commands) {
    ManualCommand entry{command.name, command.summary,
                        std::string(kHeadings.at(static_cast<std::size_t>(section)))};
    if (command.on_store_dirs) {
      entry.parameters.push_back(Describe(GlobalParameters().back().Required()));
    }
    for (const Parameter& parameter : command.parameters) {
      entry.parameters.push_back(Describe(parameter));
    }
    manual.commands.push_back(std::move(entry));
  }
  manual.topics = {
      {"POINTS AND SIZES",
       "A POINT is VOLUME@WHEN. WHEN is latest, a snapshot's name, -90s, '5m ago', 14:03:07, "
       "'2026-12-25 14:03:07', RFC 3339 or Unix seconds. A local time that daylight saving repeats "
       "or skips is refused with both readings.\n"
       "A SIZE is 10G, 10GiB, 1.5T or bytes. Units are binary."},
      {"ENVIRONMENT",
       "ARK_DIR names the cluster's folder. By default it is $XDG_DATA_HOME/ark or "
       "~/.local/share/ark; if that does not exist and this host is a member of a cluster, it is "
       "/var/lib/ark."},
      {"EXIT STATUS", "0 done, 1 failed, 2 wrong usage."},
      {"SEE ALSO",
       "ark-agent(8), ark-chunk(8), ark-manager(8), ark-nbd(8), ark-store(8), and commands.md in "
       "/usr/share/doc/ark-cli."}};
  return manual;
}

}  // namespace ark
