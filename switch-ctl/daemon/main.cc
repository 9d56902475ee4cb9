#include <cstdlib>
#include <thread>

#include "base/daemon.h"
#include "base/epoll_reactor.h"
#include "base/flags/daemon_flags.h"
#include "base/flags/etcd_flag.h"
#include "base/flags/monitoring_flags.h"
#include "base/log.h"
#include "base/random_id.h"
#include "base/text/names.h"
#include "base/text/quantities.h"
#include "proto/control/daemon_security.h"
#include "proto/control/etcd_store.h"
#include "switch-ctl/daemon/api.h"
#include "switch-ctl/daemon/metrics.h"
#include "switch-ctl/daemon/programmer.h"
#include "switch-ctl/rollout/compile.h"
#include "switch-ctl/rules/methods.h"
#include "switch-ctl/rules/notation.h"

namespace ark::gray {
namespace {

constexpr int kWrongUsage = 2;
// The largest rules that the store takes, with room to spare.
constexpr int kRequestBytesMax = 32 << 20;

struct Flags {
  std::string name;
  std::vector<std::string> etcd;
  std::string listen = "127.0.0.1:0";
  std::string xds_listen;
  std::string ark_dir;
  std::string data;
  Duration lease = 5s;
  std::string probe_dir = "/etc/ark/probes";

  std::string switch_name;
  std::uint64_t mac = 0;
  std::vector<std::string> addresses;
  std::vector<std::string> routes;
  std::uint32_t cpu_port = kSwitchCpuPort;
  ProgrammerOptions programmer{.bird_include = "/run/ark-switch/vips.conf", .audit_interval = 30s};
  Monitoring monitoring;
};

[[noreturn]] void Fail(const Error& error, int status = 1) {
  fmt::print(stderr, "error: {}\n", error.message());
  std::_Exit(status);
}

template <typename T>
T OrFail(Result<T> result, int status = 1) {
  if (!result) Fail(result.error(), status);
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

// Checks each value of an option while it is parsed, so that an error can name its line.
template <typename Parse>
CLI::Validator Checked(Parse parse) {
  return CLI::Validator(
      [parse](const std::string& text) {
        const auto parsed = parse(text);
        return parsed ? std::string() : parsed.error().message();
      },
      "");
}

auto Between(Duration least, Duration most) {
  return [least, most](const std::string& text) -> Result<Duration> {
    ARK_ASSIGN(const Duration duration, ParseDuration(text));
    if (least <= duration && duration <= most) return duration;
    return Error(ErrorCode::kInvalid,
                 fmt::format("give from {} to {}", FormatDuration(least), FormatDuration(most)));
  };
}

void AddSwitchFlags(CLI::App& app, Flags& flags) {
  SwitchOptions& device = flags.programmer.device;
  const auto file = [&app](const std::string& flag, std::string& target, const std::string& help) {
    return app.add_option(flag, target, help)->type_name("FILE");
  };
  CLI::Option* name =
      app.add_option("--switch", flags.switch_name,
                     "What rules call its switch; without one, it only serves xDS")
          ->type_name("NAME")
          ->check(Checked([](const auto& text) { return CheckName(text, "switch"); }));
  CLI::Option* address = AddAddress(app, "--p4runtime", device.address, "The switch's server");
  CLI::Option* mac = AddParsed(app, "--mac", flags.mac, ParseMac,
                               "The MAC address of the switch, and of its CPU's interface")
                         ->type_name("MAC");
  name->needs(address)->needs(mac);
  address->needs(name);
  app.add_option("--device-id", device.device_id, "The switch's number there")
      ->capture_default_str();
  file("--p4runtime-ca", device.ca_file, "The authority of the switch's certificate; turns TLS on");
  file("--p4runtime-certificate", device.certificate_file, "What to show the switch");
  file("--p4runtime-key", device.key_file, "That certificate's key");
  app.add_option("--p4runtime-name", device.server_name,
                 "The name in the switch's certificate, if not its address")
      ->type_name("NAME");
  app.add_flag("--p4runtime-plaintext", device.plaintext, "Allow no TLS to another host");
  file("--p4info", device.p4info_file, "The compiled program's P4Info, for a switch that has none");
  file("--device-config", device.device_config_file, "The compiled program itself");
  app.add_flag("--replace-program", device.replace_program,
               "Load it over another program too, which interrupts traffic");
  app.add_option("--batch", device.batch_updates, "Updates in one write")
      ->check(CLI::Range(1, 10'000))
      ->capture_default_str();
  AddParsed(app, "--audit-interval", flags.programmer.audit_interval,
            Between(100ms, std::chrono::hours(24)), "How often to read the switch and mend it")
      ->type_name("DURATION")
      ->default_str(FormatDuration(flags.programmer.audit_interval));
  app.add_option("--address", flags.addresses, "The switch's own addresses, which lead to its CPU")
      ->type_name("IPV4")
      ->delimiter(',')
      ->check(Checked(ParseIpv4));
  app.add_option("--cpu-port", flags.cpu_port, "The CPU_PORT that the program was compiled with")
      ->check(CLI::Range(0, int{kSwitchPortMax}))
      ->capture_default_str();
  app.add_option("--route", flags.routes,
                 "Where all but VIPs and backends lie, as 'PREFIX port N mac MAC'")
      ->type_name("ROUTE")
      ->check(Checked(ParseRoute));
  file("--bird-socket", flags.programmer.bird_socket,
       "Announce the VIPs through the bird with this control socket");
  file("--bird-include", flags.programmer.bird_include, "Where to write them, for bird.conf")
      ->capture_default_str();
}

void AddFlags(CLI::App& app, Flags& flags) {
  AddEtcdAddresses(app, flags.etcd)->required();
  app.add_option("--name", flags.name, "Unique among the sidecars; by default the host's name")
      ->type_name("NAME")
      ->check(Checked([](const auto& text) { return CheckName(text, "sidecar"); }));
  AddAddress(app, "--listen", flags.listen, "Where 'ark gray' and xDS clients reach it");
  AddAddress(app, "--xds-listen", flags.xds_listen,
             "Also serve xDS here, on loopback, to clients without a certificate");
  app.add_option("--dir", flags.ark_dir, "The folder with its credentials; by default $ARK_DIR")
      ->type_name("FOLDER");
  app.add_option("--data", flags.data, "The folder for its audit log")->type_name("FOLDER");
  AddParsed(app, "--lease", flags.lease, Between(2s, 600s),
            "How long it may be silent before others take over")
      ->type_name("DURATION")
      ->default_str(FormatDuration(flags.lease));
  app.add_option("--probe-dir", flags.probe_dir, "The programs that probes may run")
      ->type_name("FOLDER")
      ->capture_default_str();
  AddSwitchFlags(app, flags);
  AddMonitoringFlags(app, flags.monitoring);
}

Report IdentityOf(const Flags& flags) {
  Report identity;
  identity.set_sidecar(flags.name);
  identity.set_instance(RandomId());
  identity.set_switch_name(flags.switch_name);
  Wiring& wiring = *identity.mutable_wiring();
  wiring.set_mac(flags.mac);
  for (const std::string& address : flags.addresses) {
    Route& route = *wiring.add_routes();
    route.set_address(*ParseIpv4(address));
    route.set_prefix_length(32);
    route.set_port(flags.cpu_port);
    route.set_mac(flags.mac);
  }
  for (const std::string& route : flags.routes) *wiring.add_routes() = *ParseRoute(route);
  OrFail(CheckWiring(wiring), kWrongUsage);
  return identity;
}

// Everything that matters is in etcd and the switch, so the process ends without unwinding.
[[noreturn]] void Serve(Flags flags) {
  if (flags.name.empty()) flags.name = ThisHostName();
  SidecarOptions options{IdentityOf(flags), flags.lease, flags.probe_dir};
  OrFail(SecureDaemon(flags.ark_dir, Role::kSwitch, {}, flags.data));
  OrFail(StartMonitoring(flags.monitoring, "ark-switch", flags.name));
  const auto reactor = OrFail(EpollReactor::Create());
  Mailbox mailbox(*reactor);
  EtcdStore etcd(*reactor, mailbox, flags.etcd);
  XdsServer xds;
  SidecarMetrics metrics(xds);
  std::unique_ptr<Programmer> programmer;
  options.on_situation = [&](const std::shared_ptr<const Situation>& situation) {
    // An etcd that has been lost and made anew must not take their routes from the clients.
    if (situation->view->head.changes() != 0)
      xds.Offer(CompileXds(*situation->view, situation->own));
    metrics.Take(situation);
    if (programmer) programmer->Offer(situation);
  };
  options.on_displaced = [&flags] {
    Fail({ErrorCode::kExists,
          fmt::format("another sidecar has started as '{}'; give each its own name", flags.name)},
         kWrongUsage);
  };
  Sidecar sidecar(*reactor, etcd, std::move(options));
  if (!flags.switch_name.empty()) {
    flags.programmer.takeover_delay = flags.lease / 2;
    const auto tell = [&](const SwitchState& state) {
      metrics.Take(state);
      mailbox.Post([&sidecar, state] { sidecar.Hear(state); });
    };
    programmer = OrFail(Programmer::Create(flags.programmer, tell), kWrongUsage);
  }

  const auto discover = [&xds](RpcCall& call) { return xds.Serve(call); };
  const auto server = RpcServer::Create({.standing = true, .request_bytes_max = kRequestBytesMax});
  Api api(mailbox, sidecar, *server);
  server->AddStream(rpc::kDiscover, Role::kAnyMember, discover);
  std::unique_ptr<RpcServer> open_server;
  if (!flags.xds_listen.empty()) {
    open_server = RpcServer::Create({.standing = true, .anonymous = true});
    open_server->AddStream(rpc::kDiscover, Role::kAnyMember, discover);
    Log(LogLevel::kInfo, "serving xDS on {}", OrFail(open_server->Start(flags.xds_listen)));
  }
  Log(LogLevel::kInfo, "listening on {}", OrFail(server->Start(flags.listen)));

  const std::jthread loop([&reactor] { reactor->RunUntil([] { return false; }); });
  const std::jthread writer([&programmer] {
    if (programmer) programmer->Run();
  });
  WaitForTermination();
  api.Leave();
  std::_Exit(0);
}

}  // namespace
}  // namespace ark::gray

int main(int argc, char** argv) {
  ark::gray::Flags flags;
  CLI::App app("Steers tenants to stable or gray servers, through a P4 switch and as xDS.",
               "ark-switch");
  ark::gray::AddFlags(app, flags);
  if (const auto status = ark::ParseDaemonFlags(app, argc, argv)) return *status;
  ark::InitDaemon("ark-switch");
  ark::gray::Serve(std::move(flags));
}
