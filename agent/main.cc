#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "agent/socket_server.h"
#include "base/daemon.h"
#include "base/epoll_reactor.h"
#include "base/flags/daemon_flags.h"
#include "base/flags/monitoring_flags.h"
#include "base/log.h"
#include "base/text/quantities.h"
#include "base/units.h"
#include "proto/control/daemon_security.h"
#include "proto/control/manager_client.h"

namespace ark {
namespace {

struct Flags {
  std::string ark_dir;
  std::string data;
  std::string name;
  std::string listen = "127.0.0.1:0";
  std::uint64_t memory_bytes = 64 * kMiB;
  std::uint64_t spool_bytes = kGiB;
  std::vector<uid_t> allowed_users;
  Monitoring monitoring;
  std::vector<std::string> managers;
};

void AddOptions(CLI::App& app, Flags& flags) {
  AddAddresses(app, "--manager", flags.managers,
               "The managers, which it then lists in cluster.json for this host's other programs");
  AddAddress(app, "--listen", flags.listen, "Where the other agents reach it; port 0 picks one");
  app.add_option("--name", flags.name,
                 "Unique in the cluster, and the same after a restart; by default the host's name");
  AddUsers(app, "--allow-uid", flags.allowed_users, "A user as whom libvirt runs guests");
  app.add_option("--dir", flags.ark_dir, "The folder with cluster.json, and for agent.sock")
      ->type_name("FOLDER")
      ->required();
  app.add_option("--data", flags.data,
                 "The folder for the spool, the grants and the writers' locks")
      ->type_name("FOLDER")
      ->required();
  AddParsed(app, "--memory", flags.memory_bytes, ParseSize,
            "Unsent history that one volume may keep in memory; all together get four times this")
      ->type_name("SIZE")
      ->default_str(FormatSize(flags.memory_bytes));
  AddParsed(app, "--spool", flags.spool_bytes, ParseSize, "The same on disk")
      ->type_name("SIZE")
      ->default_str(FormatSize(flags.spool_bytes));
}

// Returns only if it cannot start.
Status Serve(const Flags& flags) {
  ARK_TRY(SecureDaemon(flags.ark_dir, Role::kHypervisor, flags.managers, flags.data));
  ARK_TRY(StartMonitoring(flags.monitoring, "ark-agent", flags.name));
  FeedBudget budget{.spool_folder = flags.data};
  budget.memory_bytes_max = flags.memory_bytes;
  budget.spool_bytes_max = flags.spool_bytes;
  std::error_code error;
  std::filesystem::create_directories(flags.data, error);
  if (error) return Error::FromErrno(error.value(), "creating " + flags.data);
  ARK_ASSIGN(Fd listener, ListenAsAgent(flags.ark_dir));
  // Only if it differs, since a full disk must not keep the agent from starting.
  if (!flags.managers.empty() &&
      ReadClusterConfig(flags.ark_dir).value_or(std::vector<std::string>()) != flags.managers) {
    ARK_TRY(WriteClusterConfig(flags.ark_dir, flags.managers));
  }
  ARK_ASSIGN(WriterLocks locks, WriterLocks::Open(flags.data + "/writers"));
  ARK_ASSIGN(GrantTable grants, GrantTable::Open(flags.data, flags.allowed_users));
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());

  Host host(*reactor, flags.name, flags.ark_dir, std::move(budget), std::move(locks));
  Agent agent(host, fmt::format("{} on {} ({})", std::filesystem::canonical(flags.data).string(),
                                ThisHostName(), flags.listen.substr(0, flags.listen.rfind(':'))));
  ARK_TRY(agent.Listen(flags.listen));
  const SocketServer server(host, agent, std::move(listener), std::move(grants));
  Log(LogLevel::kInfo, "agent '{}' is serving {}", flags.name, flags.ark_dir);

  bool terminated = false;
  const std::jthread waiter([&] {
    WaitForTermination();
    host.mailbox.Post([&terminated] { terminated = true; });
  });
  reactor->RunUntil([&terminated] { return terminated; });
  reactor->BlockOn(agent.Drain());
  // Calls to a frozen peer may still be running, and nothing here needs an orderly end.
  std::_Exit(EXIT_SUCCESS);
}

}  // namespace
}  // namespace ark

int main(int argc, char** argv) try {
  ark::Flags flags{.name = ark::ThisHostName()};
  CLI::App app("Attaches this host's Ark volumes, and streams their history to the stores.",
               "ark-agent");
  ark::AddOptions(app, flags);
  ark::AddMonitoringFlags(app, flags.monitoring);
  if (const auto status = ark::ParseDaemonFlags(app, argc, argv)) return *status;
  ark::InitDaemon("ark-agent");
  fmt::print(stderr, "error: {}\n", ark::Serve(flags).error().message());
  return 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
