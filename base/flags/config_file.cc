#include "base/flags/config_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <sstream>

#include "base/flags/toml_file.h"
#include "base/text/ascii.h"
#include "base/text/quantities.h"
#include "base/units.h"

namespace ark {
namespace {

// Far above any real file. It is for a --config that names a device by mistake.
constexpr std::size_t kFileBytesMax = kMiB;

std::string KeyOf(const ManualParameter& option) { return option.name.substr(2); }

// The fewest insertions, deletions and replacements that turn one into the other.
std::size_t Distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (c == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

class Reader {
 public:
  Reader(const std::string& path, const std::vector<ManualParameter>& options)
      : path_(path), options_(options) {}

  Error At(std::uint32_t line, std::string_view message) const {
    return ErrorAt(path_, line, message);
  }

  Status Take(const toml::key& key, const toml::node& value, Settings& settings) const {
    const std::uint32_t line = key.source().begin.line;
    const auto option = std::ranges::find(options_, std::string(key.str()), KeyOf);
    if (option == options_.end()) {
      std::vector<std::string> keys(options_.size());
      std::ranges::transform(options_, keys.begin(), KeyOf);
      return At(line, fmt::format("unknown key {}; the nearest valid key is '{}'", Quote(key.str()),
                                  Nearest(key.str(), keys)));
    }
    Setting& setting = settings[option->name];
    setting.line = line;
    const toml::array* list = value.as_array();
    if (option->value.empty()) {
      if (!value.is_boolean()) return Bad(line, *option, "give true or false, without quotes");
      if (value.as_boolean()->get()) setting.words = {"true"};
    } else if (list == nullptr) {
      ARK_TRY(TakeWord(*option, value, setting));
    } else if (!option->repeated) {
      return Bad(line, *option, "give one value, and not a list");
    } else {
      for (const toml::node& element : *list) ARK_TRY(TakeWord(*option, element, setting));
    }
    return {};
  }

 private:
  Error Bad(std::uint32_t line, const ManualParameter& option, std::string_view reason) const {
    return At(line, fmt::format("bad value for '{}': {}", KeyOf(option), reason));
  }

  Status TakeWord(const ManualParameter& option, const toml::node& value, Setting& setting) const {
    const std::uint32_t line = value.source().begin.line;
    if (const auto* integer = value.as_integer()) {
      setting.words.push_back(std::to_string(integer->get()));
    } else if (const auto* fraction = value.as_floating_point()) {
      setting.words.push_back(fmt::format("{}", fraction->get()));
    } else if (const auto* text = value.as_string()) {
      setting.words.emplace_back(Trim(text->get()));
      if (setting.words.back().empty()) {
        return Bad(line, option, "it is empty; give a value, or remove the line");
      }
      if (setting.words.back().find('\0') != std::string::npos) {
        return Bad(line, option, "it holds a zero byte");
      }
    } else {
      return Bad(line, option,
                 fmt::format("give {}, as a number or as text in double quotes", option.value));
    }
    return {};
  }

  const std::string& path_;
  const std::vector<ManualParameter>& options_;
};

std::string FormatValue(const ManualParameter& option, const std::vector<std::string>& words) {
  if (option.value.empty()) return words.empty() ? "false" : "true";
  std::vector<std::string> values;
  for (const std::string& word : words) {
    // TOML's numbers have no leading zeros, and 63 bits.
    const bool number = !word.empty() && word.size() < 19 && std::ranges::all_of(word, IsDigit) &&
                        (word[0] != '0' || word.size() == 1);
    std::ostringstream quoted;
    quoted << toml::toml_formatter(toml::value<std::string>(word),
                                   toml::format_flags::allow_unicode_strings);
    values.push_back(number ? word : quoted.str());
  }
  const std::string joined = fmt::format("{}", fmt::join(values, ", "));
  return option.repeated ? "[" + joined + "]" : joined;
}

}  // namespace

std::string Nearest(std::string_view typed, const std::vector<std::string>& names) {
  std::string word = Lowercase(typed);
  std::ranges::replace(word, '_', '-');
  return *std::ranges::min_element(names, {}, [&word](const std::string& name) {
    const std::size_t distance = Distance(word, Lowercase(name));
    // "memory" is nearer to "memory-limit" than to any short key, but a slip is nearer still.
    const bool part = word.size() > 2 && (name.find(word) != std::string::npos ||
                                          word.find(name) != std::string::npos);
    return std::pair(part ? std::min<std::size_t>(distance, 2) : distance, !part);
  });
}

Result<ConfigFile> ParseConfig(std::string_view text, const std::string& path,
                               const std::vector<ManualParameter>& options, bool with_tables) {
  const Reader reader(path, options);
  ARK_ASSIGN(const toml::table document, ParseToml(text, path));
  ConfigFile config;
  for (const auto& [key, value] : document) {
    const toml::table* table = value.as_table();
    if (table == nullptr || table->is_inline()) {
      ARK_TRY(reader.Take(key, value, config.common));
    } else if (with_tables) {
      Settings& settings = config.tables[std::string(Trim(key.str()))];
      for (const auto& [inner, its_value] : *table) {
        ARK_TRY(reader.Take(inner, its_value, settings));
      }
    } else {
      return reader.At(key.source().begin.line,
                       fmt::format("this file has no tables; remove {}", Quote(key.str())));
    }
  }
  return config;
}

Result<ConfigFile> ReadConfig(const std::string& path, const std::vector<ManualParameter>& options,
                              bool with_tables) {
  ARK_ASSIGN(const std::string text, ReadTextFile(path, kFileBytesMax, "configuration"));
  return ParseConfig(text, path, options, with_tables);
}

std::string FormatConfig(const std::vector<ManualParameter>& options, const Settings& given) {
  std::string text;
  for (const ManualParameter& option : options) {
    const auto setting = given.find(option.name);
    std::vector<std::string> words;
    if (setting != given.end()) {
      words = setting->second.words;
    } else if (!option.value.empty()) {
      words = {option.fallback.empty() ? option.value : option.fallback};
    }
    text += fmt::format("\n# {}\n{}{} = {}\n", option.help, setting == given.end() ? "#" : "",
                        KeyOf(option), FormatValue(option, words));
  }
  return text;
}

}  // namespace ark
