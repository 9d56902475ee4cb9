#include "restore/subprocess.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <cerrno>
#include <csignal>
#include <cstring>

#include "base/fd.h"
#include "base/text/ascii.h"
#include "restore/file_io.h"

namespace ark {
namespace {

Result<std::string> Contents(const Fd& file) {
  std::string text(static_cast<std::size_t>(lseek(file.get(), 0, SEEK_END)), '\0');
  ARK_TRY(ReadFully(file.get(), 0, std::as_writable_bytes(std::span(text)), "a program's output"));
  return text;
}

}  // namespace

bool ProgramOutput::ExitedWith(int code) const {
  return WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == code;
}

std::string ProgramOutput::Complaint() const {
  constexpr std::size_t kBytesMax = 400;
  std::string_view text = Trim(err);
  if (text.empty()) return "it " + DescribeExit(wait_status);
  return std::string(text.substr(0, text.find('\n', kBytesMax / 2)).substr(0, 2 * kBytesMax));
}

Result<ProgramOutput> RunProgram(std::vector<std::string> words) {
  // Files, unlike pipes, cannot fill up while we wait.
  const Fd out(memfd_create("stdout", MFD_CLOEXEC));
  const Fd err(memfd_create("stderr", MFD_CLOEXEC));
  if (!out.valid() || !err.valid()) return Error::FromErrno(errno, "cannot run " + words[0]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, out.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, err.get(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  const std::vector<char*> argv = NullTerminated(words);
  pid_t pid = 0;
  const int failure = posix_spawnp(&pid, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) return Error::FromErrno(failure, "cannot run " + words[0]);

  ProgramOutput output;
  while (waitpid(pid, &output.wait_status, 0) < 0) {
    if (errno != EINTR) return Error::FromErrno(errno, "waiting for " + words[0]);
    kill(pid, SIGTERM);
  }
  ARK_ASSIGN(output.out, Contents(out));
  ARK_ASSIGN(output.err, Contents(err));
  return output;
}

std::string DescribeExit(int wait_status) {
  if (WIFEXITED(wait_status)) return fmt::format("exited with status {}", WEXITSTATUS(wait_status));
  const char* name = sigabbrev_np(WTERMSIG(wait_status));
  return name != nullptr ? fmt::format("died of SIG{}", name) : "died of a signal";
}

std::vector<char*> NullTerminated(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace ark
