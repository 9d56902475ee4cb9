// With $ARK_XDS, `ark` reaches its managers through gRPC's xDS client, as the account $ARK_ACCOUNT.
//
// That client, in gRPC 1.51, can show no certificate to an xDS server. So it talks to a relay on
// loopback inside this process, which asks a sidecar with this process's credential.

#include "proto/control/manager_route.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <thread>

#include "base/text/ascii.h"
#include "base/text/quantities.h"
#include "cli/gray/sidecars.h"
#include "switch-ctl/xds/xds.pb.h"

namespace ark::gray {
namespace {

namespace pb = envoy::service::discovery::v3;

// gRPC takes its bootstrap only from the environment, which cannot be changed safely once there are
// threads. So this is put there at the start, and filled in when the relay has a port.
constexpr std::string_view kBootstrapKey = "GRPC_XDS_BOOTSTRAP_CONFIG=";
std::array<char, 256> bootstrap{};

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return std::string(Trim(value == nullptr ? "" : value));
}

Status Relay(RpcChannel& sidecar, RpcCall& client) {
  const std::unique_ptr<RpcClientStream> upstream = sidecar.Open(rpc::kDiscover);
  std::jthread answers([&] {
    for (pb::DiscoveryResponse response; upstream->Read(response) && client.Write(response);) {
    }
    client.Cancel();
  });
  for (pb::DiscoveryRequest request; client.Read(request) && upstream->Write(request);) {
  }
  upstream->Cancel();
  return {};
}

Result<std::shared_ptr<RpcChannel>> Open(const std::string& service) {
  const std::string account = Variable("ARK_ACCOUNT");
  if (!std::ranges::all_of(account, [](char c) { return c >= ' ' && c <= '~'; })) {
    return Error(ErrorCode::kInvalid, "ARK_ACCOUNT is not ASCII text");
  }
  // gRPC would wait 15 s for a service that does not exist, and then not say so.
  ARK_ASSIGN(Sidecars sidecars, Sidecars::Named({}));
  ChangeRequest request;
  request.set_service(service);
  ARK_ASSIGN(const Overview overview, sidecars.Call(rpc::kGetOverview, request));
  if (overview.services_size() != 1 || overview.services(0).account_header().empty()) {
    return Error(ErrorCode::kInvalid, "its backends have no 'api'");
  }

  // It serves until the process ends.
  static RpcServer* const relay =
      RpcServer::Create({.standing = true, .anonymous = true}).release();
  relay->AddStream(rpc::kDiscover, Role::kAnyMember,
                   [channel = sidecars.channel()](RpcCall& call) { return Relay(*channel, call); });
  ARK_ASSIGN(const std::string address, relay->Start("127.0.0.1:0"));
  fmt::format_to_n(&bootstrap.at(kBootstrapKey.size()), bootstrap.size() - kBootstrapKey.size() - 1,
                   R"({{"node":{{"id":"ark"}},"xds_servers":[{{"server_uri":"ipv4:{}",)"
                   R"("channel_creds":[{{"type":"insecure"}}],"server_features":["xds_v3"]}}]}})",
                   address);
  ChannelOptions options{.server = Role::kManager, .standing = true};
  if (!account.empty()) options.metadata = {{overview.services(0).account_header(), account}};
  return RpcChannel::To("xds:///" + service, std::move(options));
}

const struct Registration {
  Registration() noexcept {
    const std::string target = Variable("ARK_XDS");
    std::string_view service = target;
    TakePrefix(service, "xds:///");
    if (service.empty()) return;
    kBootstrapKey.copy(bootstrap.data(), kBootstrapKey.size());
    putenv(bootstrap.data());
    unsetenv("GRPC_XDS_BOOTSTRAP");
    // Unlike ours, the xDS client's channel would go to $http_proxy.
    setenv("no_grpc_proxy", "127.0.0.1", 1);
    RouteManagerCalls(fmt::format("ARK_XDS routes calls by service {}", Quote(service)),
                      [name = std::string(service)] { return Open(name); });
  }
} kRegistration;

}  // namespace
}  // namespace ark::gray
