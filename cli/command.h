#pragma once

// How a file declares commands of `ark`:
//
//   Status Create(Invocation& call) {
//     ARK_ASSIGN(const std::string name, call.Name("NAME"));
//     ...
//     call.Report(Json::Object({{"name", name}}), fmt::format("Created {}", name));
//     return {};
//   }
//   const CommandFamily kFamily(Section::kVolumes, [] {
//     return std::vector<Command>{
//         {"create", "Create a volume", Create, {Argument("NAME", "The new volume")}}};
//   });

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "base/text/json.h"
#include "base/text/names.h"

namespace ark {

struct Parameter {
  enum class Kind : std::uint8_t {
    kArgument,   // One positional word.
    kArguments,  // All the remaining ones.
    kOption,     // --name VALUE
    kOptions,    // The same, any number of times.
    kFlag,       // --name
    kProgram,    // A command line, taken as it is. It follows "--" if there are other arguments.
  };

  Kind kind;
  std::string name;  // "NAME", or "--timeout".
  std::string help;
  std::string value_name{};  // "SECONDS".
  std::string fallback{};    // What the getters see when it is not given.
  bool required = false;

  Parameter Optional() const;
  Parameter Required() const;
  Parameter Default(std::string value) const;
};

// Arguments are required, and options optional, unless changed as above.
Parameter Argument(std::string name, std::string help);
Parameter Arguments(std::string name, std::string help);
Parameter Option(std::string name, std::string value_name, std::string help);
Parameter RepeatedOption(std::string name, std::string value_name, std::string help);
Parameter Flag(std::string name, std::string help);
Parameter Program(std::string name, std::string help);

// One run of a command: what the user typed, and the way to answer.
class Invocation {
 public:
  struct Given {
    std::vector<std::string> words{};
    std::string fallback{};
  };
  // By parameter name, including the global "--json", "--yes" and "--store-dir".
  using Values = std::map<std::string, Given, std::less<>>;

  Invocation(Values values, std::string ark_dir)
      : values_(std::move(values)), ark_dir_(std::move(ark_dir)) {}

  // Absolute.
  const std::string& ark_dir() const { return ark_dir_; }
  const std::vector<std::string>& store_dirs() const { return All("--store-dir"); }
  bool json() const { return Has("--json"); }

  // These require a declared parameter. Has() is false for one that fell back to its default.
  bool Has(std::string_view parameter) const { return !All(parameter).empty(); }
  const std::vector<std::string>& All(std::string_view parameter) const;
  const std::string& Text(std::string_view parameter) const;

  // A failure of these counts as wrong usage.
  Result<std::string> Name(std::string_view parameter, std::string_view kind = "volume");
  Result<std::uint64_t> Number(std::string_view parameter, std::uint64_t least, std::uint64_t most);
  Result<std::uint64_t> Size(std::string_view parameter);
  Result<std::uint64_t> VolumeSize(std::string_view parameter);
  Result<std::uint64_t> Rate(std::string_view parameter);
  Result<Duration> Interval(std::string_view parameter);
  Result<WallTime> Time(std::string_view parameter);
  // A bare VOLUME is kLive.
  Result<PointName> Point(std::string_view parameter);
  Result<std::string> Choice(std::string_view parameter, const std::vector<std::string>& choices);

  // The error to return for wrong usage, which exits with 2 where any other exits with 1.
  Error WrongUsage(std::string message);
  template <typename T>
  Result<T> AsUsage(Result<T> parsed) {
    if (!parsed) return WrongUsage(parsed.error().message());
    return parsed;
  }
  bool wrong_usage() const { return wrong_usage_; }

  // Before destroying data. `loss` is a clause: "removing volume 'a' destroys its 3 GiB of data".
  // Passes with --yes, asks on a terminal, and otherwise fails.
  Status Confirm(std::string_view loss) const;

  // The command's one answer, on stdout: `json` with --json, otherwise `text` as whole lines.
  void Report(const Json& json, std::string_view text) const;

 private:
  const Given& Find(std::string_view parameter) const;

  Values values_;
  std::string ark_dir_;
  bool wrong_usage_ = false;
};

// A line on stderr, for what is neither the answer nor the error.
void Note(std::string_view text);

struct Command {
  std::string name;  // "create", or "snapshot create".
  std::string summary;
  Status (*run)(Invocation& call);
  std::vector<Parameter> parameters{};
  // Chosen when --store-dir is given, and only then. It may share its name with another command.
  bool on_store_dirs = false;
};

// The headings of `ark --help`, in order.
enum class Section : std::uint8_t { kLocalCluster, kVolumes, kImages, kHistory, kOperations };

// Defining one at namespace scope adds its commands to `ark`.
class CommandFamily {
 public:
  using Declare = std::vector<Command> (*)();
  CommandFamily(Section section, Declare declare) noexcept;

  // In the order of `ark --help`.
  static std::vector<std::pair<Section, Command>> All();

 private:
  Section section_;
  Declare declare_;
  const CommandFamily* previous_;
};

}  // namespace ark
