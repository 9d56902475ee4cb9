#pragma once

// From rules to xDS resources. A service NAME is a listener and a route configuration of that name,
// and the two clusters NAME/stable and NAME/gray. Both always exist, so no route ever leads to a
// cluster that a client cannot get.

#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "switch-ctl/rollout/view.h"

namespace ark::gray {

// In the order in which changes are sent: what is named before what names it.
enum XdsType : std::uint8_t { kClusters, kEndpoints, kListeners, kRoutes };
inline constexpr std::array<const char*, 4> kXdsTypeUrls{
    "type.googleapis.com/envoy.config.cluster.v3.Cluster",
    "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment",
    "type.googleapis.com/envoy.config.listener.v3.Listener",
    "type.googleapis.com/envoy.config.route.v3.RouteConfiguration"};

// Serialised, by type and name.
using XdsResources = std::array<std::map<std::string, std::string>, kXdsTypeUrls.size()>;

XdsResources CompileXds(const View& view, const Report& sidecar);

}  // namespace ark::gray
