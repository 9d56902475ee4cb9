#include "base/flags/daemon_flags.h"

#include <fmt/core.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>

#include "base/flags/config_file.h"
#include "base/flags/etcd_flag.h"
#include "base/flags/manual.h"
#include "base/text/ascii.h"
#include "base/text/quantities.h"

namespace ark {
namespace {

constexpr int kWrongUsage = 2;

template <typename Number>
bool IsNumber(std::string_view text) {
  Number number = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), number);
  return parsed.ec == std::errc() && parsed.ptr == text.end();
}

// The two below are CLI11 transforms: they mend `text`, and return what is wrong with it.
std::string TidyAddress(std::string& text) {
  text = std::string(Trim(text));
  if (text.starts_with("unix:")) return {};
  // As etcd's own flags and tools spell an address.
  constexpr std::string_view kScheme = "http://";
  if (text.starts_with(kScheme)) text.erase(0, kScheme.size());
  const std::size_t colon = text.rfind(':');
  if (colon != std::string::npos && colon > 0 && text.find_first_of("/ ") == std::string::npos &&
      IsNumber<std::uint16_t>(std::string_view(text).substr(colon + 1))) {
    return {};
  }
  return Quote(text) + " is not a HOST:PORT address, such as 10.0.0.1:7400 or [fd00::1]:7400";
}

std::string NumberUser(std::string& text) {
  if (IsNumber<uid_t>(text)) {
    // CLI11 would take a leading zero for octal.
    text = std::to_string(std::stoul(text));
    return {};
  }
  const passwd* account = getpwnam(text.c_str());
  if (account == nullptr) return "there is no user " + Quote(text);
  text = std::to_string(account->pw_uid);
  return {};
}

// Those of its option groups too.
std::vector<CLI::Option*> AllOptions(CLI::App& app) {
  std::vector<CLI::Option*> options = app.get_options();
  for (CLI::App* group : app.get_subcommands([](CLI::App*) { return true; })) {
    for (CLI::Option* option : group->get_options()) {
      // Each has a copy of --help.
      if (option != group->get_help_ptr()) options.push_back(option);
    }
  }
  return options;
}

std::string NameOf(const CLI::Option& option) { return "--" + option.get_single_name(); }

// CLI11 appends what it checks, as in "UINT:UINT in [1 - 64]" or "TEXT:{text,json}".
std::string ValueOf(const CLI::Option& option) {
  if (option.get_items_expected_max() == 0) return {};
  std::string type = option.get_type_name();
  if (const std::size_t open = type.find('{'); open != std::string::npos) {
    type = type.substr(open + 1, type.find('}') - open - 1);
    std::ranges::replace(type, ',', '|');
  }
  return type.starts_with("UINT") || type.starts_with("INT") ? "N" : type;
}

ManualParameter Describe(const CLI::Option& option) {
  return {.name = NameOf(option),
          .value = ValueOf(option),
          .help = option.get_description(),
          .fallback = option.get_default_str(),
          .required = option.get_required(),
          .repeated = option.get_items_expected_max() > 1};
}

std::string TableRule(const CLI::Option& option) {
  return fmt::format(
      "A table named like the {0} sets keys for that {1} alone. Once there is one, each {1} needs "
      "its own.",
      NameOf(option), option.get_single_name());
}

Manual Describe(CLI::App& app, const CLI::Option* table_option) {
  Manual manual{.program = app.get_name(), .section = 8, .summary = app.get_description()};
  for (const CLI::Option* option : AllOptions(app)) manual.options.push_back(Describe(*option));
  manual.topics = {
      {"CONFIGURATION",
       fmt::format("The file of --config is TOML, and its keys are the options without their "
                   "dashes. The command line overrides it. The systemd unit reads "
                   "/etc/ark/{}.toml when it starts.\n{}",
                   manual.program.substr(manual.program.find('-') + 1),
                   table_option == nullptr ? "" : TableRule(*table_option))},
      {"EXIT STATUS", "0 after SIGTERM, 1 on a failure, 2 for a wrong option or configuration."},
      {"SEE ALSO", "ark(1), and configuration.md and packages.md in /usr/share/doc/ark-cli."}};
  return manual;
}

// Gives the options that the command line left out their values from a file.
class Configurator {
 public:
  Configurator(CLI::App& app, const CLI::Option* table_option)
      : app_(app), table_option_(table_option) {
    for (CLI::Option* option : AllOptions(app)) {
      if (option == app.get_help_ptr()) continue;
      known_.push_back(Describe(*option));
      if (!option->get_configurable()) continue;
      options_[NameOf(*option)] = option;
      keys_.push_back(Describe(*option));
    }
  }

  Status Load(const std::string& path) const {
    ARK_ASSIGN(const ConfigFile file, ReadConfig(path, known_, table_option_ != nullptr));
    ARK_ASSIGN(Settings settings, TableOf(file, path));
    settings.insert(file.common.begin(), file.common.end());
    for (const auto& [name, setting] : settings) ARK_TRY(Apply(path, name, setting));
    return {};
  }

  std::string Print() const {
    Settings given;
    for (const auto& [name, option] : options_) {
      if (option->count() > 0) given[name].words = option->results();
    }
    std::string text = fmt::format(
        "# {0}: {1}\n# Each key is an option of {0}(8). Those after a '#' show their default, or "
        "in capitals\n# what they take. A change applies at the next start.\n{2}",
        app_.get_name(), app_.get_description(), FormatConfig(keys_, given));
    if (table_option_ != nullptr) {
      text +=
          fmt::format("\n# {}\n#[\"{}\"]\n", TableRule(*table_option_), ValueOf(*table_option_));
    }
    return text;
  }

 private:
  // A table that is not found is an error, or a slip in its name would drop its keys unnoticed.
  Result<Settings> TableOf(const ConfigFile& file, const std::string& path) const {
    if (file.tables.empty()) return Settings();
    std::vector<std::string> words = table_option_->results();
    if (const auto key = file.common.find(NameOf(*table_option_));
        words.empty() && key != file.common.end()) {
      words = key->second.words;
    }
    if (words.empty()) return Settings();
    if (file.tables.contains(words[0])) return file.tables.at(words[0]);
    std::vector<std::string> names;
    for (const auto& table : file.tables) names.push_back(table.first);
    return Error(ErrorCode::kInvalid,
                 fmt::format(R"({} has no table ["{}"]; add it, or correct the nearest, ["{}"])",
                             path, words[0], Nearest(words[0], names)));
  }

  Status Apply(const std::string& path, const std::string& name, const Setting& setting) const {
    const auto wrong = [&](std::string_view message) {
      return Error(ErrorCode::kInvalid, fmt::format("{}:{}: {}", path, setting.line, message));
    };
    const auto found = options_.find(name);
    if (found == options_.end()) {
      return wrong(fmt::format("{} is taken only on the command line; remove this line", name));
    }
    CLI::Option& option = *found->second;
    if (option.count() > 0 || setting.words.empty()) return {};
    try {
      option.add_result(setting.words)->run_callback();
    } catch (const CLI::ConversionError&) {
      return wrong(fmt::format("bad value for '{}': {} is not {}", name.substr(2),
                               Quote(setting.words[0]),
                               ValueOf(option) == "N" ? "a whole number in range" : "valid"));
    } catch (const CLI::Error& error) {
      std::string_view reason = error.what();
      TakePrefix(reason, name + ": ");
      return wrong(fmt::format("bad value for '{}': {}", name.substr(2), reason));
    }
    return {};
  }

  CLI::App& app_;
  const CLI::Option* table_option_;
  std::map<std::string, CLI::Option*> options_;
  std::vector<ManualParameter> keys_;
  // With those that a file may not set, which would otherwise be taken for slips of the pen.
  std::vector<ManualParameter> known_;
};

}  // namespace

std::optional<int> ParseDaemonFlags(CLI::App& app, int argc, char** argv,
                                    const CLI::Option* table_option) {
  const Configurator configurator(app, table_option);
  app.set_version_flag("--version", app.get_name() + " " ARK_VERSION);
  // CLI11 runs these in the order in which they were added, once it has the whole command line, and
  // checks only afterwards for what is required.
  const auto load = [&configurator](const std::string& path) {
    if (const Status loaded = configurator.Load(path); !loaded) {
      throw CLI::FileError(loaded.error().message());
    }
  };
  const auto print = [&configurator] {
    fmt::print("{}", configurator.Print());
    throw CLI::Success();
  };
  app.add_option_function<std::string>("--config", load, "A TOML file with more of these options")
      ->type_name("FILE")
      ->configurable(false);
  app.add_flag_callback("--print-config", print, "Print the options as a commented file, and exit")
      ->configurable(false);
  const CLI::Option* check = app.add_flag("--check-config")
                                 ->description("Check the options and the file, and exit")
                                 ->configurable(false);

  const std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  if (!words.empty() && (words[0] == "--manual" || words[0] == "--complete")) {
    const Manual manual = Describe(app, table_option);
    fmt::print("{}", words[0] == "--manual" ? FormatManPage(manual)
                                            : Complete(manual, {words.begin() + 1, words.end()}));
    return 0;
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::FileError& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return kWrongUsage;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  return check->count() > 0 ? std::optional(0) : std::nullopt;
}

CLI::Option* AddAddress(CLI::App& app, const std::string& flag, std::string& target,
                        const std::string& help) {
  return app.add_option(flag, target, help)
      ->transform(CLI::Validator(TidyAddress, ""))
      ->type_name("HOST:PORT")
      ->default_str(target);
}

CLI::Option* AddAddresses(CLI::App& app, const std::string& flag, std::vector<std::string>& target,
                          const std::string& help) {
  return app.add_option(flag, target, help)
      ->delimiter(',')
      ->transform(CLI::Validator(TidyAddress, ""))
      ->type_name("HOST:PORT");
}

CLI::Option* AddEtcdAddresses(CLI::App& app, std::vector<std::string>& target) {
  const auto tidy = [](std::string& text) {
    const std::string scheme = Trim(text).starts_with("https://") ? "https://" : "";
    text = std::string(Trim(text).substr(scheme.size()));
    std::string problem = TidyAddress(text);
    text.insert(0, scheme);
    return problem;
  };
  return app
      .add_option("--etcd", target,
                  "etcd's client endpoints; off loopback, or after https://, they speak TLS")
      ->delimiter(',')
      ->transform(CLI::Validator(tidy, ""))
      ->type_name("HOST:PORT");
}

CLI::Option* AddUsers(CLI::App& app, const std::string& flag, std::vector<uid_t>& target,
                      const std::string& help) {
  return app.add_option(flag, target, help)
      ->transform(CLI::Validator(NumberUser, ""))
      ->type_name("USER");
}

std::string ThisHostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace ark
