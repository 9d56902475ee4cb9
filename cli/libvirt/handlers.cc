#include "cli/libvirt/handlers.h"

#include <fmt/format.h>
#include <glib.h>

#include <cstdlib>
#include <iostream>
#include <iterator>
#include <thread>
#include <tuple>

#include "base/daemon.h"
#include "base/log.h"
#include "base/metrics/tls_port.h"
#include "cli/libvirt/commands.h"
#include "cli/local/installation.h"
#include "libvirt-hooks/domain_xml.h"
#include "libvirt-hooks/hook.h"
#include "libvirt-hooks/listener.h"
#include "libvirt-hooks/state.h"
#include "proto/control/credential_keeper.h"
#include "restore/subprocess.h"

namespace ark {
namespace virt {
namespace {

// QEMU would wait for ever for a socket that nobody serves.
Status StartVhostUser(Invocation& call, const std::string& xml) {
  ARK_ASSIGN(const Element domain, Element::Parse(xml, "domain"));
  for (const ArkDisk& disk : ArkDisksOf(domain)) {
    if (!disk.vhost_user || !SameFolder(disk.ark_dir, call.ark_dir())) continue;
    ARK_TRY(RunArk(call, {"vhost-user", "start", disk.name}));
  }
  return {};
}

}  // namespace

Result<Guest> Guest::Find(Invocation& call) {
  const std::string& name = call.Text("DOMAIN");
  ARK_ASSIGN(const Connection connection, Connect(call.Text("--connect")));
  ARK_ASSIGN(const Domain domain, FindDomain(connection, name));
  ARK_ASSIGN(const Element definition, DefinitionOf(domain));
  return Guest{name, connection, domain, definition, virDomainIsActive(domain.get()) != 0};
}

Result<Json> RunArk(Invocation& call, std::vector<std::string> words,
                    const std::vector<std::string>& options) {
  const std::string command = words.at(0);
  ARK_ASSIGN(const std::string program, FindDaemonProgram("ark"));
  words.insert(words.begin(), {program, "--json", "--yes"});
  for (const std::string& option : options) {
    if (call.Has(option)) words.push_back(option + "=" + call.Text(option));
  }
  gchar* output = nullptr;
  int status = 0;
  const bool ran = g_spawn_sync(nullptr, NullTerminated(words).data(), nullptr, G_SPAWN_DEFAULT,
                                nullptr, nullptr, &output, nullptr, &status, nullptr) != 0;
  const std::unique_ptr<gchar, decltype(&g_free)> owner(output, g_free);
  if (!ran) return Error(ErrorCode::kIo, "cannot run " + program);
  if (status != 0) {
    return Error(ErrorCode::kIo, fmt::format("'ark {}' {}", command, DescribeExit(status)));
  }
  return Json::Parse(output);
}

NewVolumes::~NewVolumes() {
  for (const std::string& name : made_) std::ignore = RunArk(call_, {"rm", name});
}

Result<std::string> NewVolumes::Choose(const std::string& domain, const std::string& target) const {
  std::string name = ArkNameOf(domain) + "-" + target;
  const Result<bool> found = HasWriter(call_.ark_dir(), name);
  if (found.Is(ErrorCode::kNotFound)) return name;
  if (!found) return found.error();
  return Error(ErrorCode::kExists,
               fmt::format("disk {0} would become volume '{1}', which exists; remove it with 'ark "
                           "rm {1}', or give the domain another name",
                           target, name));
}

Result<std::string> SaveDefinition(const std::string& ark_dir, const Element& definition) {
  ARK_ASSIGN(const Fields state, CaptureState(definition));
  ARK_ASSIGN(Ledger ledger, Ledger::Lock(ark_dir, definition.Text("name")));
  return RecordState(ark_dir, ledger, state, Present());
}

}  // namespace virt

Status RunLibvirtCommand(LibvirtCommand command, Invocation& call) {
  switch (command) {
    case LibvirtCommand::kSetup:
      return virt::Setup(call);
    case LibvirtCommand::kXml:
      return virt::PrintDisk(call);
    case LibvirtCommand::kAdopt:
      return virt::Adopt(call);
    case LibvirtCommand::kSnapshot:
      return virt::Snapshot(call);
    case LibvirtCommand::kSnapshots:
      return virt::ListSnapshots(call);
    case LibvirtCommand::kRevert:
      return virt::Revert(call);
    case LibvirtCommand::kRestore:
      return virt::Restore(call);
    case LibvirtCommand::kFreeze:
      return virt::Freeze(call);
    case LibvirtCommand::kListen:
      InitDaemon("ark-libvirt");
      FollowManagers(call.ark_dir(), {});
      SetMetricsCredential(OwnCredentialPath());
      ARK_TRY(StartMonitoring(
          {.metrics = {call.Text("--metrics-listen"), call.Text("--metrics-target-file")}},
          "ark-libvirt", call.Text("--name")));
      std::thread([] {
        WaitForTermination();
        std::_Exit(EXIT_SUCCESS);
      }).detach();
      virt::Listen(call.ark_dir(), call.Text("--connect"));
    case LibvirtCommand::kHook:
      break;
  }
  SetLogSink([](LogLevel level, std::string_view message) {
    if (level >= LogLevel::kWarning) Note(fmt::format("ark: {}", message));
  });
  const std::string xml(std::istreambuf_iterator<char>(std::cin), {});
  ARK_TRY(virt::RunHook(call.ark_dir(), call.Text("OPERATION"), xml));
  return call.Text("OPERATION") == "prepare" ? virt::StartVhostUser(call, xml) : Status();
}

}  // namespace ark
