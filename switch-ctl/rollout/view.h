#pragma once

// All that etcd holds about gray releases, at one revision. What a switch or an xDS client is given
// is a function of a View and of one sidecar's Report, so every sidecar can predict and explain it.

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/result.h"
#include "switch-ctl/rules/gray.pb.h"

namespace ark::gray {

// Each has up to three groups of buckets in a switch while its rules change.
inline constexpr std::size_t kServicesMax = 64;

struct Service {
  std::shared_ptr<const Rules> rules;
  Rollout rollout;
  std::int64_t revision = 0;

  const std::string& name() const { return rollout.service(); }
  // Whether the rollout is being probed, and may yet widen or fail by itself.
  bool under_way() const;
  // How many stages select gray traffic now.
  int stages_in_force() const;
  const Stage& stage() const { return rules->stages(static_cast<int>(rollout.stage())); }
};

struct View {
  Head head;
  std::int64_t head_revision = 0;
  // The newest revision of any record, and their number: it differs if anything does.
  std::pair<std::int64_t, std::size_t> stamp;
  std::map<std::string, Service> services;
  std::vector<Report> sidecars;  // The one that spoke last comes first.

  // An empty name means the only one.
  Result<const Service*> Find(const std::string& name) const;
  const Report* PrimaryOf(const std::string& switch_name) const;
  // The sidecar that probes the service's rollout and moves it on.
  const Report* ConductorOf(const Service& service) const;
};

// Empty if it says nothing of the service.
const ServiceReport& ReportOn(const Report* report, const std::string& service);

// Whether this sidecar is to probe the rollout now. A view is `fresh` while etcd answers.
bool Conducts(const View& view, bool fresh, const Service& service, const Report& sidecar);

// Whether this sidecar has to know how the service's backends are.
bool Concerns(const Rules& rules, const Report& sidecar);

// The backends that get each version's traffic, as `sidecar` sees their health.
struct Pools {
  // All of them if none is known to be up, since it may be the checks that are broken.
  std::vector<const Backend*> stable;
  // Empty if none is fit, and then their traffic goes to the stable ones.
  std::vector<const Backend*> gray;
};
Pools PoolsOf(const View& view, const Service& service, const Report& sidecar);

// Whether the ready switch of `sidecar` is to draw the service's traffic. When the VIPs change
// hands, each switch keeps announcing until the other does.
bool ShouldAnnounce(const View& view, const Service& service, const Report& sidecar);

// Why the service's switches do not hold its current generation, or nothing if they do.
std::string Pending(const View& view, const Service& service);

}  // namespace ark::gray
