#include "cli/recovery/foreground.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>

#include "base/text/quantities.h"
#include "restore/subprocess.h"

namespace ark {

Result<int> RunInForeground(std::vector<std::string> words, std::vector<std::string> variables) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view ours = *entry;
    const auto replaces = [name = ours.substr(0, ours.find('=') + 1)](const std::string& given) {
      return given.starts_with(name);
    };
    if (std::ranges::none_of(variables, replaces)) variables.emplace_back(ours);
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child = 0;
  const int failure = posix_spawnp(&child, words[0].c_str(), &actions, nullptr,
                                   NullTerminated(words).data(), NullTerminated(variables).data());
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) return Error::FromErrno(failure, "cannot run " + Quote(words[0]));
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return Error::FromErrno(errno, "waiting for " + Quote(words[0]));
    kill(child, SIGTERM);
  }
  return status;
}

}  // namespace ark
