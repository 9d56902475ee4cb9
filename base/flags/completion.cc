#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <span>
#include <sstream>

#include "base/flags/manual.h"

namespace ark {
namespace {

// Where on a command line the cursor stands.
class Position {
 public:
  Position(const Manual& manual, std::span<const std::string> before) : manual_(manual) {
    for (const std::string& word : before) Pass(word);
  }

  // By word, with what each means.
  std::map<std::string, std::string> Candidates(
      const std::string& typed, const std::function<std::vector<std::string>()>& volumes) const {
    std::map<std::string, std::string> found;
    if (foreign_) return found;
    if (awaiting_ != nullptr) {
      if (awaiting_->value.find('|') == std::string::npos) return found;
      std::istringstream choices(awaiting_->value);
      for (std::string choice; std::getline(choices, choice, '|');) {
        // In "auto|DURATION" only the first is to be typed as it stands.
        if (std::ranges::none_of(choice, [](char c) { return c >= 'A' && c <= 'Z'; })) {
          found.emplace(choice, "");
        }
      }
    } else if (typed.starts_with('-') || manual_.commands.empty()) {
      for (const ManualParameter* option : Options()) found.emplace(option->name, option->help);
    } else {
      if (positionals_ == 0) found = NextWords();
      const ManualParameter* next = NextPositional();
      if (next != nullptr && next->names_volume && volumes) {
        for (const std::string& volume : volumes()) found.emplace(volume, "");
      }
    }
    return found;
  }

 private:
  void Pass(const std::string& word) {
    if (awaiting_ != nullptr) {
      awaiting_ = nullptr;
    } else if (word == "--") {
      foreign_ = true;
    } else if (word.starts_with('-')) {
      for (const ManualParameter* option : Options()) {
        if (option->name == word && !option->value.empty()) awaiting_ = option;
      }
    } else if (positionals_ == 0 && NextWords().contains(word)) {
      name_ += word + " ";
    } else {
      const ManualParameter* next = NextPositional();
      foreign_ = foreign_ || (next != nullptr && next->is_program);
      ++positionals_;
    }
  }

  // Those that make the command's name longer. A family is described by its members.
  std::map<std::string, std::string> NextWords() const {
    std::map<std::string, std::string> words;
    for (const ManualCommand& command : manual_.commands) {
      if (!command.name.starts_with(name_)) continue;
      const std::string rest = command.name.substr(name_.size());
      const std::size_t space = rest.find(' ');
      std::string& meaning = words[rest.substr(0, space)];
      if (space != std::string::npos) {
        meaning += (meaning.empty() ? "" : ", ") + rest.substr(space + 1);
      } else if (meaning.empty()) {
        meaning = command.summary;
      }
    }
    return words;
  }

  // Several commands may share a name.
  std::vector<const ManualParameter*> Options() const {
    std::vector<const ManualParameter*> options;
    for (const ManualParameter& option : manual_.options) options.push_back(&option);
    for (const ManualCommand& command : manual_.commands) {
      if (command.name + " " != name_) continue;
      for (const ManualParameter& parameter : command.parameters) {
        if (parameter.is_option()) options.push_back(&parameter);
      }
    }
    return options;
  }

  const ManualParameter* NextPositional() const {
    for (const ManualCommand& command : manual_.commands) {
      if (command.name + " " != name_) continue;
      std::size_t index = 0;
      for (const ManualParameter& parameter : command.parameters) {
        if (parameter.is_option()) continue;
        if (index++ == positionals_ || parameter.repeated) return &parameter;
      }
    }
    return nullptr;
  }

  const Manual& manual_;
  std::string name_;  // The command's words so far, each with a space after it.
  std::size_t positionals_ = 0;
  const ManualParameter* awaiting_ = nullptr;  // The option whose value comes next.
  bool foreign_ = false;
};

}  // namespace

std::string Complete(const Manual& manual, const std::vector<std::string>& words,
                     const std::function<std::vector<std::string>()>& volumes) {
  if (words.empty()) return {};
  const Position position(manual, std::span(words).first(words.size() - 1));
  std::string lines;
  for (const auto& [word, meaning] : position.Candidates(words.back(), volumes)) {
    if (word.starts_with(words.back())) lines += fmt::format("{}\t{}\n", word, meaning);
  }
  return lines;
}

}  // namespace ark
