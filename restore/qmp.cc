#include "restore/qmp.h"

#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>

#include "base/text/quantities.h"
#include "base/units.h"
#include "restore/file_io.h"

namespace ark {
namespace {

constexpr timeval kPatience{.tv_sec = 30};
// Far more than the description of a machine with hundreds of disks.
constexpr std::size_t kMessageBytesMax = 16 * kMiB;

}  // namespace

Result<Qmp> Qmp::Connect(const std::string& path) {
  const std::string doing = "cannot use QEMU's monitor at " + Quote(path);
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) return Error::FromErrno(ENAMETOOLONG, doing);
  path.copy(address.sun_path, path.size());
  Fd connection(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(connection.get(), SOL_SOCKET, option, &kPatience, sizeof kPatience);
  }
  if (connect(connection.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    return Error::FromErrno(errno, doing);
  }
  Qmp monitor(std::move(connection));
  const Result<Json> greeting = monitor.Receive();
  if (!greeting) return greeting.error().While(doing);
  const Result<Json> ready = monitor.Call("qmp_capabilities");
  if (!ready) return ready.error().While(doing);
  return monitor;
}

Result<Json> Qmp::Receive() {
  while (received_.find('\n') == std::string::npos && received_.size() < kMessageBytesMax) {
    std::array<char, 16 * kKiB> piece{};
    const ssize_t count = read(socket_.get(), piece.data(), piece.size());
    if (count > 0) {
      received_.append(piece.data(), static_cast<std::size_t>(count));
    } else if (count == 0) {
      return Error(ErrorCode::kUnavailable, "QEMU has gone");
    } else if (errno == EAGAIN) {
      return Error(ErrorCode::kTimedOut, "QEMU does not answer; is another program connected?");
    } else if (errno != EINTR) {
      return Error::FromErrno(errno, "reading from QEMU");
    }
  }
  const std::size_t end = std::min(received_.find('\n'), received_.size());
  Result<Json> message = Json::Parse(std::string_view(received_).substr(0, end));
  received_.erase(0, end + 1);
  if (!message) return Error(ErrorCode::kInvalid, "it is not a QMP monitor, as made by -qmp");
  return message;
}

Result<Json> Qmp::Call(std::string_view command, const Json& arguments) {
  const std::string request = Json::Object({{"execute", command}, {"arguments", arguments}}).Dump();
  ARK_TRY(WriteFully(socket_.get(), {}, std::as_bytes(std::span(request)), "QEMU's monitor"));
  for (;;) {
    ARK_ASSIGN(const Json reply, Receive());
    if (reply["event"].AsString()) continue;
    const std::optional<std::string> refusal = reply["error"]["desc"].AsString();
    if (!refusal) return reply["return"];
    return Error(ErrorCode::kInvalid, fmt::format("QEMU refused {}: {}", command, *refusal));
  }
}

}  // namespace ark
