#include <cstdlib>
#include <thread>

#include "base/daemon.h"
#include "base/epoll_reactor.h"
#include "base/flags/daemon_flags.h"
#include "base/flags/etcd_flag.h"
#include "base/flags/monitoring_flags.h"
#include "base/log.h"
#include "manager/daemon/authority.h"
#include "manager/daemon/front.h"
#include "manager/daemon/metrics.h"
#include "manager/daemon/service.h"
#include "proto/control/credential_keeper.h"
#include "proto/control/daemon_security.h"
#include "proto/control/etcd_store.h"
#include "proto/control/manager_client.h"

namespace ark {
namespace {

struct Flags {
  std::vector<std::string> etcd;
  std::vector<std::string> front;
  std::string listen = "127.0.0.1:0";
  std::string config_dir;
  std::string ark_dir;
  std::string data;
  ManagerOptions options{.name = ""};
  Monitoring monitoring;
};

[[noreturn]] void Fail(const Error& error) {
  fmt::print(stderr, "error: {}\n", error.message());
  std::_Exit(1);
}

[[noreturn]] void ServeAsFront(const Flags& flags, RpcServer& server) {
  ManagerClient leaders(flags.front);
  AddFront(server, leaders);
  const Result<std::string> address = server.Start(flags.listen);
  if (!address) Fail(address.error());
  Log(LogLevel::kInfo, "listening on {} as a front", *address);
  FollowManagers(flags.ark_dir, flags.front);
  WaitForTermination();
  std::_Exit(0);
}

// Everything that matters is in etcd, so the process ends without unwinding, as it may in a crash.
[[noreturn]] void Serve(Flags flags) {
  // It follows itself, once it has an address.
  const Status secured = SecureDaemon(flags.ark_dir, Role::kManager, {}, flags.data);
  if (!secured) Fail(secured.error());
  const Status monitored = StartMonitoring(flags.monitoring, "ark-manager", flags.options.name);
  if (!monitored) Fail(monitored.error());
  const std::unique_ptr<RpcServer> server =
      RpcServer::Create({.standing = true, .request_bytes_max = 16 << 20});
  if (!flags.front.empty()) ServeAsFront(flags, *server);
  const auto created = EpollReactor::Create();
  if (!created) Fail(created.error());
  Reactor& reactor = **created;
  Mailbox mailbox(reactor);
  EtcdStore store(reactor, mailbox, flags.etcd);
  Service service(reactor, mailbox, *server, /*alone=*/!flags.config_dir.empty());
  Authority authority(mailbox, store, *server, /*alone=*/!flags.config_dir.empty());

  const Result<std::string> address = server->Start(flags.listen);
  if (!address) Fail(address.error());
  if (!flags.config_dir.empty()) {
    const Status written = WriteClusterConfig(flags.config_dir, {*address});
    if (!written) Fail(written.error());
  }
  Log(LogLevel::kInfo, "listening on {}", *address);
  flags.options.address = *address;
  if (flags.options.name.empty()) flags.options.name = *address;
  flags.options.instance = NewRequestId();
  service.Start(store, flags.options);

  const std::jthread loop([&reactor] { reactor.RunUntil([] { return false; }); });
  FollowManagers(flags.ark_dir, {*address});
  const MetricsSource metrics([&address](Scrape& scrape) { CollectManager(*address, scrape); });
  WaitForTermination();
  std::_Exit(0);
}

}  // namespace
}  // namespace ark

int main(int argc, char** argv) {
  ark::Flags flags;
  CLI::App app("Keeps an Ark cluster's volumes and map in etcd, and handles its failures.",
               "ark-manager");
  CLI::Option* etcd = ark::AddEtcdAddresses(app, flags.etcd)->required();
  ark::AddAddresses(app, "--front", flags.front,
                    "Never lead, and use no etcd: pass operators' calls on to these managers")
      ->each([etcd](const std::string& /*address*/) { etcd->required(false); });
  ark::AddAddress(app, "--listen", flags.listen, "Where the others reach it; port 0 picks one");
  app.add_option("--name", flags.options.name, "Unique among the managers; by default its address");
  app.add_option("--dir", flags.ark_dir, "The folder with its credentials; by default $ARK_DIR")
      ->type_name("FOLDER");
  app.add_option("--data", flags.data, "The folder for its audit log")->type_name("FOLDER");
  app.add_option("--write-config", flags.config_dir,
                 "Write FOLDER/cluster.json, naming only itself")
      ->type_name("FOLDER");
  app.add_option("--default-pool", flags.options.default_pool_devices,
                 "Create the first pool, over devices, once this many have registered");
  app.add_option("--expect-stores", flags.options.expected_stores,
                 "Create no volume until this many stores have registered");
  ark::AddMonitoringFlags(app, flags.monitoring);
  if (const auto status = ark::ParseDaemonFlags(app, argc, argv)) return *status;
  ark::InitDaemon("ark-manager");
  ark::Serve(std::move(flags));
}
