#include "cli/command.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>

#include "base/text/ascii.h"
#include "base/text/quantities.h"

namespace ark {
namespace {

using Kind = Parameter::Kind;

const CommandFamily*& NewestFamily() noexcept {
  static const CommandFamily* newest = nullptr;
  return newest;
}

// main() finds out whether stdout took everything.
void PrintLines(std::FILE* stream, std::string_view text) {
  if (text.empty()) return;
  (void)std::fwrite(text.data(), 1, text.size(), stream);
  if (!text.ends_with('\n')) (void)std::fputc('\n', stream);
  (void)std::fflush(stream);
}

}  // namespace

Parameter Parameter::Optional() const {
  Parameter changed = *this;
  changed.required = false;
  return changed;
}

Parameter Parameter::Required() const {
  Parameter changed = *this;
  changed.required = true;
  return changed;
}

Parameter Parameter::Default(std::string value) const {
  Parameter changed = Optional();
  changed.fallback = std::move(value);
  return changed;
}

Parameter Argument(std::string name, std::string help) {
  return Parameter{Kind::kArgument, std::move(name), std::move(help)}.Required();
}

Parameter Arguments(std::string name, std::string help) {
  return Parameter{Kind::kArguments, std::move(name), std::move(help)}.Required();
}

Parameter Option(std::string name, std::string value_name, std::string help) {
  return {Kind::kOption, std::move(name), std::move(help), std::move(value_name)};
}

Parameter RepeatedOption(std::string name, std::string value_name, std::string help) {
  return {Kind::kOptions, std::move(name), std::move(help), std::move(value_name)};
}

Parameter Flag(std::string name, std::string help) {
  return {Kind::kFlag, std::move(name), std::move(help)};
}

Parameter Program(std::string name, std::string help) {
  return Parameter{Kind::kProgram, std::move(name), std::move(help)}.Required();
}

const Invocation::Given& Invocation::Find(std::string_view parameter) const {
  const auto found = values_.find(parameter);
  ARK_CHECK(found != values_.end());
  return found->second;
}

const std::vector<std::string>& Invocation::All(std::string_view parameter) const {
  return Find(parameter).words;
}

const std::string& Invocation::Text(std::string_view parameter) const {
  const Given& given = Find(parameter);
  return given.words.empty() ? given.fallback : given.words.back();
}

Result<std::string> Invocation::Name(std::string_view parameter, std::string_view kind) {
  ARK_TRY(AsUsage(CheckName(Text(parameter), kind)));
  return Text(parameter);
}

Result<std::uint64_t> Invocation::Number(std::string_view parameter, std::uint64_t least,
                                         std::uint64_t most) {
  const std::string_view text = Text(parameter);
  std::uint64_t number = 0;
  const auto [end, failure] = std::from_chars(text.begin(), text.end(), number);
  if (failure != std::errc{} || end != text.end() || number < least || number > most) {
    return WrongUsage(fmt::format("invalid {} {}: give a whole number from {} to {}", parameter,
                                  Quote(text), least, most));
  }
  return number;
}

Result<std::uint64_t> Invocation::Size(std::string_view parameter) {
  return AsUsage(ParseSize(Text(parameter)));
}

Result<std::uint64_t> Invocation::VolumeSize(std::string_view parameter) {
  return AsUsage(ParseVolumeSize(Text(parameter)));
}

Result<std::uint64_t> Invocation::Rate(std::string_view parameter) {
  return AsUsage(ParseRate(Text(parameter)));
}

Result<Duration> Invocation::Interval(std::string_view parameter) {
  // Added to a clock's reading, a longer one could overflow.
  constexpr Duration kLongest = std::chrono::years(100);
  ARK_ASSIGN(const Duration interval, AsUsage(ParseDuration(Text(parameter))));
  return std::min(interval, kLongest);
}

Result<WallTime> Invocation::Time(std::string_view parameter) {
  return AsUsage(ParseTime(Text(parameter), TimeContext::Current()));
}

Result<PointName> Invocation::Point(std::string_view parameter) {
  std::string_view text = Text(parameter);
  TakePrefix(text, "ark://");
  return AsUsage(ParsePoint(text, TimeContext::Current()));
}

Result<std::string> Invocation::Choice(std::string_view parameter,
                                       const std::vector<std::string>& choices) {
  const std::string& text = Text(parameter);
  if (std::ranges::find(choices, text) != choices.end()) return text;
  return WrongUsage(
      fmt::format("invalid {} {}: use {}", parameter, Quote(text), fmt::join(choices, " or ")));
}

Error Invocation::WrongUsage(std::string message) {
  wrong_usage_ = true;
  return {ErrorCode::kInvalid, std::move(message)};
}

Status Invocation::Confirm(std::string_view loss) const {
  if (Has("--yes")) return {};
  if (isatty(STDIN_FILENO) == 0) {
    return Error(ErrorCode::kDenied,
                 fmt::format("{}. Nothing was changed; add --yes to go ahead", loss));
  }
  (void)std::fputs(fmt::format("ark: {}. Go ahead? [y/N] ", loss).c_str(), stderr);
  std::array<char, 64> line{};
  if (std::fgets(line.data(), line.size(), stdin) != nullptr) {
    const std::string answer = Lowercase(Trim(line.data()));
    if (answer == "y" || answer == "yes") return {};
  }
  return Error(ErrorCode::kDenied, "not confirmed; nothing was changed");
}

void Invocation::Report(const Json& json, std::string_view text) const {
  PrintLines(stdout, this->json() ? json.Dump() : std::string(text));
}

void Note(std::string_view text) { PrintLines(stderr, text); }

CommandFamily::CommandFamily(Section section, Declare declare) noexcept
    : section_(section), declare_(declare), previous_(std::exchange(NewestFamily(), this)) {}

std::vector<std::pair<Section, Command>> CommandFamily::All() {
  std::vector<const CommandFamily*> families;
  for (const auto* family = NewestFamily(); family != nullptr; family = family->previous_) {
    families.insert(families.begin(), family);
  }
  std::ranges::stable_sort(families, {}, &CommandFamily::section_);
  std::vector<std::pair<Section, Command>> commands;
  for (const CommandFamily* family : families) {
    for (Command& command : family->declare_()) {
      commands.emplace_back(family->section_, std::move(command));
    }
  }
  return commands;
}

}  // namespace ark
