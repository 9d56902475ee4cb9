#include <fmt/core.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "agent/socket_server.h"
#include "base/daemon_flags.h"
#include "base/epoll_reactor.h"
#include "base/log.h"
#include "base/text/quantities.h"

namespace ark {
namespace {

struct Flags {
  std::string ark_dir;
  std::string data;
  std::string name;
  std::string listen = "127.0.0.1:0";
  std::string memory = "64M";
  std::string spool = "1G";
  std::vector<uid_t> allowed_users;
  Monitoring monitoring;
};

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Returns only if it cannot start.
Status Serve(const Flags& flags) {
  ARK_TRY(StartMonitoring(flags.monitoring, "ark-agent", flags.name));
  FeedBudget budget{.spool_folder = flags.data};
  ARK_ASSIGN(budget.memory_bytes_max, ParseSize(flags.memory));
  ARK_ASSIGN(budget.spool_bytes_max, ParseSize(flags.spool));
  std::error_code error;
  std::filesystem::create_directories(flags.data, error);
  if (error) return Error::FromErrno(error.value(), "creating " + flags.data);
  ARK_ASSIGN(Fd listener, ListenAsAgent(flags.ark_dir));
  ARK_ASSIGN(WriterLocks locks, WriterLocks::Open(flags.data + "/writers"));
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());

  Host host(*reactor, flags.name, flags.ark_dir, std::move(budget), std::move(locks));
  Agent agent(host, fmt::format("{} on {} ({})", std::filesystem::canonical(flags.data).string(),
                                HostName(), flags.listen.substr(0, flags.listen.rfind(':'))));
  ARK_TRY(agent.Listen(flags.listen));
  const SocketServer server(host, agent, std::move(listener), flags.allowed_users);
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
  ark::Flags flags{.name = ark::HostName()};
  CLI::App app("Attaches this host's Ark volumes, and streams their history to the stores.",
               "ark-agent");
  app.set_version_flag("--version", "ark-agent " ARK_VERSION);
  app.add_option("--dir", flags.ark_dir, "The folder with cluster.json, and for agent.sock")
      ->required();
  app.add_option("--data", flags.data, "The folder for the spool and the writers' locks")
      ->required();
  app.add_option("--name", flags.name, "Unique in the cluster, and the same after a restart")
      ->capture_default_str();
  app.add_option("--listen", flags.listen, "HOST:PORT for the other agents")->capture_default_str();
  app.add_option("--memory", flags.memory, "Unsent history that one volume may keep in memory")
      ->capture_default_str();
  app.add_option("--spool", flags.spool, "And on disk; all volumes get four times each")
      ->capture_default_str();
  app.add_option("--allow-uid", flags.allowed_users, "Another user who may open volumes");
  ark::AddMonitoringFlags(app, flags.monitoring);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  ark::InitDaemon("ark-agent");
  fmt::print(stderr, "error: {}\n", ark::Serve(flags).error().message());
  return 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
