#include "switch-ctl/daemon/probes.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <functional>
#include <vector>

#include "base/fd.h"
#include "base/tcp.h"
#include "base/text/quantities.h"

namespace ark::gray {
namespace {

// Of an answer or a program's output. What is expected must lie within it.
constexpr std::size_t kAnswerBytesMax = 64 << 10;
constexpr std::size_t kComplaintBytesMax = 200;
constexpr Duration kProgramPollInterval = 10ms;

Error Failure(std::string message) { return {ErrorCode::kUnavailable, std::move(message)}; }

// Appends what can be read at once. False once the writer has gone, or `into` is full.
bool ReadSome(int fd, std::string& into) {
  std::array<char, 4096> piece{};
  while (into.size() < kAnswerBytesMax) {
    const ssize_t length = read(fd, piece.data(), piece.size());
    if (length <= 0) return length < 0 && errno == EAGAIN;
    into.append(piece.data(), static_cast<std::size_t>(length));
  }
  return false;
}

// Connects, sends, and returns what came until it was `enough` or the peer closed.
Task<Result<std::string>> Exchange(Reactor& reactor, std::string address, std::string unsent,
                                   std::function<bool(const std::string&)> enough, Duration limit) {
  const BootTime deadline = reactor.Now() + limit;
  ARK_CO_ASSIGN(const Fd socket, DialTcp(address));
  WaitQueue events(reactor);
  const Watch watch(reactor, socket.get(), [&events](std::uint32_t) { events.WakeAll(); });
  std::string answer;
  for (;;) {
    // Asked afresh: if this process was held up, the timer may have fired before the event.
    pollfd state{socket.get(), POLLOUT, 0};
    poll(&state, 1, 0);
    int error = 0;
    socklen_t length = sizeof error;
    if (answer.empty()) getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
    if (error != 0) co_return Error::FromErrno(error, "connecting");
    if (state.revents != 0) {
      const ssize_t sent = send(socket.get(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
      if (sent > 0) unsent.erase(0, static_cast<std::size_t>(sent));
      const bool open = ReadSome(socket.get(), answer);
      if (!open || (unsent.empty() && enough(answer))) co_return answer;
    }
    if (reactor.Now() >= deadline) break;
    co_await events.WaitFor(deadline - reactor.Now());
  }
  if (!answer.empty()) co_return answer;
  co_return Failure("no answer within " + FormatDuration(limit));
}

Task<Status> Converse(Reactor& reactor, const Probe& probe, Duration limit) {
  const bool http = !probe.http_path().empty();
  std::string request = probe.send();
  if (http) {
    request = fmt::format("GET {} HTTP/1.0\r\nHost: {}\r\nUser-Agent: ark-switch\r\n\r\n",
                          probe.http_path(), probe.address());
  }
  const std::function<bool(const std::string&)> enough = [&](const std::string& answer) {
    return answer.find(probe.expect()) != std::string::npos &&
           (!http || answer.find('\n') != std::string::npos);
  };
  ARK_CO_ASSIGN(const std::string answer,
                co_await Exchange(reactor, probe.address(), request, enough, limit));
  const std::string first_line = answer.substr(0, answer.find_first_of("\r\n"));
  if (http && !(first_line.starts_with("HTTP/") && first_line.find(" 2") == first_line.find(' ') &&
                first_line.find(' ') != std::string::npos)) {
    co_return Failure("it answered " + Quote(first_line));
  }
  if (enough(answer)) co_return Status();
  co_return Failure(
      fmt::format("its answer, {}, lacks {}", Quote(first_line), Quote(probe.expect())));
}

// A program and whatever it starts, which end with this.
class Child {
 public:
  Child() = default;
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (pid_ == 0) return;
    kill(-pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  Status Start(std::vector<std::string> words, std::vector<std::string> variables, int output) {
    const auto pointers = [](std::vector<std::string>& texts) {
      std::vector<char*> list(texts.size() + 1);
      for (std::size_t i = 0; i < texts.size(); ++i) list[i] = texts[i].data();
      return list;
    };
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
    posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
    // A daemon holds SIGTERM back and ignores SIGPIPE, which a program would inherit.
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t signals;
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes, &signals);
    sigaddset(&signals, SIGPIPE);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(
        &attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    pid_t pid = 0;
    const int error = posix_spawn(&pid, words[0].c_str(), &files, &attributes,
                                  pointers(words).data(), pointers(variables).data());
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    if (error != 0) return Error::FromErrno(error, "cannot run " + words[0]);
    pid_ = pid;
    return {};
  }

  // It is left a zombie, so that its group's number stays its own.
  bool Ended(siginfo_t& how) const {
    how = {};
    waitid(P_PID, static_cast<id_t>(pid_), &how, WEXITED | WNOHANG | WNOWAIT);
    return how.si_pid != 0;
  }

 private:
  pid_t pid_ = 0;
};

Task<Status> RunProgram(Reactor& reactor, const Probe& probe, const ProbeContext& context) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) co_return Error::FromErrno(errno, "making a pipe");
  const Fd output(ends[0]);
  const Fd its_end(ends[1]);
  fcntl(output.get(), F_SETFL, O_NONBLOCK);
  std::vector<std::string> words(probe.program().begin(), probe.program().end());
  words[0] = context.program_dir + "/" + words[0];
  std::vector<std::string> variables;
  variables.push_back("ARK_SERVICE=" + context.service);
  variables.push_back("ARK_STAGE=" + context.stage);
  for (char** variable = environ; *variable != nullptr; ++variable)
    variables.emplace_back(*variable);
  Child child;
  ARK_CO_TRY(child.Start(std::move(words), std::move(variables), its_end.get()));

  const BootTime deadline = reactor.Now() + context.limit;
  std::string said;
  siginfo_t how{};
  for (bool ended = false; !ended;) {
    co_await reactor.Sleep(kProgramPollInterval);
    ended = child.Ended(how);
    ReadSome(output.get(), said);
    said.erase(0, said.size() - std::min(said.size(), kComplaintBytesMax));
    if (!ended && reactor.Now() >= deadline) {
      co_return Failure("it did not end within " + FormatDuration(context.limit));
    }
  }
  if (how.si_code == CLD_EXITED && how.si_status == 0) co_return Status();
  co_return Failure(fmt::format("it {} {}{}{}",
                                how.si_code == CLD_EXITED ? "exited with" : "died of signal",
                                how.si_status, said.empty() ? "" : ": ", said));
}

}  // namespace

Task<Status> Connects(Reactor& reactor, std::string address, Duration limit) {
  const std::function<bool(const std::string&)> anything = [](const std::string&) { return true; };
  const std::string nothing;
  ARK_CO_TRY(co_await Exchange(reactor, address, nothing, anything, limit));
  co_return Status();
}

Task<Status> RunProbe(Reactor& reactor, Probe probe, ProbeContext context) {
  Task<Status> run = probe.program().empty() ? Converse(reactor, probe, context.limit)
                                             : RunProgram(reactor, probe, context);
  const Status outcome = co_await run;
  if (outcome) co_return Status();
  const std::string name =
      probe.program().empty() ? probe.address() + probe.http_path() : probe.program(0);
  co_return outcome.error().While(fmt::format("probe {} (line {})", name, probe.line()));
}

}  // namespace ark::gray
