#include "switch-ctl/xds/resources.h"

#include "base/text/ascii.h"
#include "switch-ctl/rules/check.h"
#include "switch-ctl/rules/notation.h"
#include "switch-ctl/xds/xds.pb.h"

namespace ark::gray {
namespace {

namespace pb = envoy::service::discovery::v3;

void UseSameStream(pb::ConfigSource& source) {
  source.set_ads("");
  source.set_resource_api_version(pb::ConfigSource::V3);
}

pb::Listener ListenerOf(const std::string& name) {
  pb::HttpConnectionManager manager;
  manager.set_stat_prefix(name);
  manager.mutable_rds()->set_route_config_name(name);
  UseSameStream(*manager.mutable_rds()->mutable_config_source());
  auto& router = *manager.add_http_filters();
  router.set_name("router");
  router.mutable_typed_config()->set_type_url(
      "type.googleapis.com/envoy.extensions.filters.http.router.v3.Router");
  pb::Listener listener;
  listener.set_name(name);
  pb::Any& packed = *listener.mutable_api_listener()->mutable_api_listener();
  packed.set_type_url(
      "type.googleapis.com/"
      "envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager");
  packed.set_value(manager.SerializeAsString());
  return listener;
}

std::string EscapeForRegex(const std::string& text) {
  std::string escaped;
  for (const char c : text) {
    if (!IsLetter(c) && !IsDigit(c) && c != '_') escaped += '\\';
    escaped += c;
  }
  return escaped;
}

void Match(const Rules& rules, const Rule& rule, pb::HeaderMatcher& header) {
  if (rule.kind() == Rule::COOKIE) {
    // The whole header has to match. gRPC joins repeated headers with commas.
    header.set_name("cookie");
    header.mutable_safe_regex_match()->set_google_re2("");
    header.mutable_safe_regex_match()->set_regex(
        "(.*[;,] *)?" + EscapeForRegex(rule.name() + "=" + rule.value()) + " *([;,].*)?");
  } else {
    header.set_name(rule.kind() == Rule::ACCOUNT ? rules.account_header() : rule.name());
    header.set_exact_match(rule.kind() == Rule::ACCOUNT ? rule.name() : rule.value());
  }
}

pb::RouteConfiguration RoutesOf(const Service& service, int stages) {
  pb::RouteConfiguration routes;
  routes.set_name(service.name());
  pb::VirtualHost& host = *routes.add_virtual_hosts();
  host.set_name(service.name());
  host.add_domains("*");
  const auto add = [&](const char* version) -> pb::RouteMatch& {
    pb::Route& route = *host.add_routes();
    route.mutable_route()->set_cluster(service.name() + version);
    route.mutable_match()->set_prefix("");
    return *route.mutable_match();
  };
  if (stages > 0 && service.stage().everyone()) {
    add("/gray");
    return routes;
  }
  std::uint32_t share = 0;
  for (int index = 0; index < stages; ++index) {
    const Stage& stage = service.rules->stages(index);
    share = std::max(share, stage.basis_points());
    for (const Rule& rule : stage.rules()) {
      if (rule.kind() >= Rule::ACCOUNT) Match(*service.rules, rule, *add("/gray").add_headers());
    }
  }
  if (share != 0) {
    auto& fraction = *add("/gray").mutable_runtime_fraction()->mutable_default_value();
    fraction.set_numerator(share);
    fraction.set_denominator(pb::RuntimeFractionalPercent::FractionalPercent::TEN_THOUSAND);
  }
  add("/stable");
  return routes;
}

void AddCluster(const std::string& name, const std::vector<const Backend*>& pool,
                XdsResources& resources) {
  pb::Cluster cluster;
  cluster.set_name(name);
  cluster.set_type(pb::Cluster::EDS);
  UseSameStream(*cluster.mutable_eds_cluster_config()->mutable_eds_config());
  resources[kClusters][name] = cluster.SerializeAsString();

  pb::ClusterLoadAssignment assignment;
  assignment.set_cluster_name(name);
  pb::LocalityLbEndpoints& locality = *assignment.add_endpoints();
  // gRPC refuses endpoints without a locality, and skips those of one without a weight.
  locality.set_locality("");
  locality.mutable_load_balancing_weight()->set_value(1);
  for (const Backend* backend : pool) {
    const std::size_t colon = backend->api().rfind(':');
    std::string host = backend->api().substr(0, colon);
    if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
    pb::SocketAddress& address = *locality.add_lb_endpoints()
                                      ->mutable_endpoint()
                                      ->mutable_address()
                                      ->mutable_socket_address();
    address.set_address(host);
    address.set_port_value(*ParseNumber(backend->api().substr(colon + 1), 65535, "port"));
  }
  resources[kEndpoints][name] = assignment.SerializeAsString();
}

}  // namespace

XdsResources CompileXds(const View& view, const Report& sidecar) {
  XdsResources resources;
  for (const auto& [name, service] : view.services) {
    if (!ServesCalls(*service.rules)) continue;
    const Pools pools = PoolsOf(view, service, sidecar);
    AddCluster(name + "/stable", pools.stable, resources);
    // Never empty: a client may still have routes to it.
    AddCluster(name + "/gray", pools.gray.empty() ? pools.stable : pools.gray, resources);
    resources[kListeners][name] = ListenerOf(name).SerializeAsString();
    resources[kRoutes][name] =
        RoutesOf(service, pools.gray.empty() ? 0 : service.stages_in_force()).SerializeAsString();
  }
  return resources;
}

}  // namespace ark::gray
