#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "base/log.h"
#include "cli/command_line.h"
#include "cli/terminal.h"
#include "client/volume.h"
#include "proto/control/credential_keeper.h"
#include "proto/control/manager_client.h"

namespace ark {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

int Fail(const Error& error, int status) {
  Note("ark: " + error.message());
  return status;
}

std::string AbsoluteArkDir() {
  std::error_code ignored;
  std::string dir = std::filesystem::absolute(DefaultArkDir(), ignored);
  while (dir.size() > 1 && dir.ends_with('/')) dir.pop_back();
  return dir;
}

// A shell waits for this, so a cluster that does not answer at once has none.
std::vector<std::string> VolumeNames() {
  std::vector<std::string> names;
  UseCommandCredential(AbsoluteArkDir());
  if (const auto list = ManagerClient(AbsoluteArkDir()).Call(manager_rpc::kListVolumes, {}, 2s)) {
    for (const v1::VolumeRecord& volume : list->volumes()) names.push_back(volume.name());
  }
  return names;
}

Result<CommandLine> Understand(const CommandList& commands, std::vector<std::string> words) {
  const std::string first = words.empty() ? "" : words[0];
  if (first == "--manual") return CommandLine{.help = FormatManPage(DescribeCommands(commands))};
  if (first != "--complete") return ParseCommandLine(commands, std::move(words));
  words.erase(words.begin());
  return CommandLine{.help = Complete(DescribeCommands(commands), words, VolumeNames)};
}

int Run(std::vector<std::string> words) {
  if (secure_getenv("ARK_LOG") != nullptr) {
    SetLogSink([](LogLevel /*level*/, std::string_view message) { Note(message); });
  }
  const CommandList commands = CommandFamily::All();
  auto line = Understand(commands, std::move(words));
  if (!line) return Fail(line.error(), kWrongUsage);
  if (line->command == nullptr) {
    (void)std::fputs(line->help.c_str(), stdout);
  } else {
    Invocation call(std::move(line->values), AbsoluteArkDir());
    UseCommandCredential(call.ark_dir());
    if (const Status outcome = line->command->run(call); !outcome) {
      const int status = Fail(outcome.error(), call.wrong_usage() ? kWrongUsage : kFailed);
      DieIfInterrupted();
      return status;
    }
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    return Fail(Error(ErrorCode::kIo, "cannot write the answer to standard output"), kFailed);
  }
  return 0;
}

}  // namespace
}  // namespace ark

int main(int argc, char** argv) { return ark::Run({argv + 1, argv + argc}); }
