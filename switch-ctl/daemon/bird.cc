#include "switch-ctl/daemon/bird.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>

#include "base/fd.h"
#include "base/text/ascii.h"
#include "switch-ctl/rules/notation.h"

namespace ark::gray {
namespace {

constexpr timeval kAnswerLimit{.tv_sec = 5};
// A line for each of some thousand sessions.
constexpr std::size_t kAnswerBytesMax = 1 << 20;

// A reply's last line starts with four digits and a space. Codes from 8000 on are errors.
Result<std::string> ReadReply(const Fd& socket) {
  std::string reply;
  std::array<char, 4096> piece{};
  while (reply.size() < kAnswerBytesMax) {
    const ssize_t length = read(socket.get(), piece.data(), piece.size());
    if (length <= 0) return Error::FromErrno(length < 0 ? errno : ECONNRESET, "reading its answer");
    reply.append(piece.data(), static_cast<std::size_t>(length));
    if (reply.size() < 2 || !reply.ends_with('\n')) continue;
    const std::string last = reply.substr(reply.rfind('\n', reply.size() - 2) + 1);
    if (last.size() < 5 || !std::all_of(&last[0], &last[4], IsDigit) || last[4] != ' ') continue;
    if (last[0] >= '8') return Error(ErrorCode::kInvalid, std::string(Trim(last.substr(5))));
    return reply;
  }
  return Error(ErrorCode::kInvalid, "its answer has no end");
}

std::string Render(const std::set<std::uint32_t>& vips) {
  std::string text = "# Written by ark-switch.\nprotocol static ark_vips {\n  ipv4;\n";
  for (const std::uint32_t vip : vips) {
    text += fmt::format("  route {}/32 blackhole;\n", FormatIpv4(vip));
  }
  return text + "}\n";
}

std::string ContentOf(const std::string& path) {
  std::ifstream file(path);
  std::string text;
  std::getline(file, text, '\0');
  return text;
}

// Bird runs as another user, and must never read half a file.
Status Replace(const std::string& path, const std::string& text) {
  const std::string draft = fmt::format("{}.{}", path, getpid());
  const Fd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644));
  if (file.valid() && fchmod(file.get(), 0644) == 0 &&
      write(file.get(), text.data(), text.size()) == std::ssize(text) &&
      rename(draft.c_str(), path.c_str()) == 0) {
    return {};
  }
  Error error = Error::FromErrno(errno, "cannot write " + path);
  unlink(draft.c_str());
  return error;
}

}  // namespace

Result<std::string> Bird::Ask(const std::string& command) const {
  const auto converse = [&]() -> Result<std::string> {
    sockaddr_un address{.sun_family = AF_UNIX};
    socket_path_.copy(address.sun_path, sizeof address.sun_path - 1);
    const Fd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
      setsockopt(socket.get(), SOL_SOCKET, option, &kAnswerLimit, sizeof kAnswerLimit);
    }
    if (connect(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
      return Error::FromErrno(errno, "connecting to " + socket_path_);
    }
    ARK_TRY(ReadReply(socket));
    const std::string line = command + "\n";
    if (send(socket.get(), line.data(), line.size(), MSG_NOSIGNAL) != std::ssize(line)) {
      return Error::FromErrno(errno, "sending");
    }
    return ReadReply(socket);
  };
  Result<std::string> reply = converse();
  if (!reply) return reply.error().While(fmt::format("telling bird to '{}'", command));
  return reply;
}

Status Bird::Announce(const std::set<std::uint32_t>& vips, bool insist) {
  const std::string text = Render(vips);
  if (taken_ == vips && (!insist || ContentOf(include_path_) == text)) return {};
  taken_.reset();
  Status outcome = Replace(include_path_, text);
  if (outcome) {
    if (const auto reply = Ask("configure"); !reply) outcome = reply.error();
  }
  if (!outcome) {
    // A slip elsewhere in bird's configuration must not keep traffic coming to a dead pipeline.
    if (vips.empty()) (void)Ask("disable ark_vips");
    return outcome;
  }
  if (const auto reply = Ask("enable ark_vips"); !reply) {
    return reply.error().While(fmt::format("does bird.conf include {}? It failed", include_path_));
  }
  taken_ = vips;
  return {};
}

std::set<std::uint32_t> Bird::Listed() const {
  std::set<std::uint32_t> vips;
  std::ifstream file(include_path_);
  for (std::string word; file >> word;) {
    if (!word.ends_with("/32")) continue;
    if (const auto vip = ParseIpv4(word.substr(0, word.find('/')))) vips.insert(*vip);
  }
  return vips;
}

Result<bool> Bird::HasPeer() const {
  ARK_ASSIGN(const std::string protocols, Ask("show protocols"));
  return protocols.find(" Established") != std::string::npos;
}

}  // namespace ark::gray
