// ark rdma enable, ark rdma disable

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/codec.h"
#include "base/epoll_reactor.h"
#include "base/text/quantities.h"
#include "cli/command.h"
#include "rdma/network.h"
#include "rdma/setting.h"
#include "restore/file_io.h"

namespace ark {
namespace {

constexpr std::string_view kRestart =
    "Programs take this up when they start: restart this host's chunk servers and agent.";

Status Enable(Invocation& call) {
  const RdmaSetting setting{call.Text("INTERFACE"), !call.Has("--no-fallback")};
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  const auto trial = MakeRdmaNetwork(*reactor, setting.interface)->Listen(":0", [](auto) {});
  if (!trial) return trial.error().While("cannot use RDMA on " + Quote(setting.interface));
  const std::string& address = (*trial)->address();
  const std::string host = address.substr(0, address.rfind(':'));
  const std::string path = RdmaSettingPath(call.ark_dir());
  ARK_ASSIGN(const auto file, PendingFile::Create(path, true));
  ARK_TRY(WriteFully(file->fd(), 0, AsBytes(EncodeRdmaSetting(setting)), path));
  // Guests' QEMUs read it too.
  if (fchmod(file->fd(), 0644) != 0) return Error::FromErrno(errno, "cannot write " + path);
  ARK_TRY(file->Publish());
  call.Report(
      Json::Object(
          {{"interface", setting.interface}, {"address", host}, {"fallback", setting.fallback}}),
      fmt::format("This host uses RDMA on {} ({}), and {} back to TCP.\n{}", setting.interface,
                  host, setting.fallback ? "may fall" : "never falls", kRestart));
  return {};
}

Status Disable(Invocation& call) {
  const std::string path = RdmaSettingPath(call.ark_dir());
  if (unlink(path.c_str()) != 0 && errno != ENOENT) {
    return Error::FromErrno(errno, "cannot remove " + path);
  }
  call.Report(Json::Object({{"interface", Json()}}),
              fmt::format("This host uses TCP alone.\n{}", kRestart));
  return {};
}

const CommandFamily kFamily(Section::kOperations, [] {
  return std::vector<Command>{
      {"rdma enable",
       "Carry this host's IO and replication over RDMA",
       Enable,
       {Argument("INTERFACE", "The network interface of the RDMA device, with an IP address"),
        Flag("--no-fallback", "Where RDMA is missing or fails, wait instead of using TCP")}},
      {"rdma disable", "Go back to TCP on this host", Disable}};
});

}  // namespace
}  // namespace ark
