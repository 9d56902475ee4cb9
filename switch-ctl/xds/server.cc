#include "switch-ctl/xds/server.h"

#include <fmt/core.h>

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <optional>
#include <thread>

#include "base/log.h"
#include "switch-ctl/rollout/steps.h"
#include "switch-ctl/xds/xds.pb.h"

namespace ark::gray {
namespace {

namespace pb = envoy::service::discovery::v3;

// Each has two threads.
constexpr std::size_t kClientsMax = 2048;
// Several times the names of all the resources that there can be.
constexpr std::size_t kNamesBytesMax = 64 << 10;

struct Subscription {
  std::set<std::string> names{};
  bool wildcard = false;
  bool ever_named = false;
  // Counts changes of the above. Each is answered, even if the resources stay the same.
  std::uint64_t edition = 0;

  // Listeners and clusters can be had all at once, by "*" or by never having named any.
  void Take(const pb::DiscoveryRequest& request, std::size_t type) {
    std::set<std::string> wanted(request.resource_names().begin(), request.resource_names().end());
    if (edition != 0 && wanted == names) return;
    ever_named = ever_named || !wanted.empty();
    wildcard = (type == kListeners || type == kClusters) && (!ever_named || wanted.contains("*"));
    names = std::move(wanted);
    ++edition;
  }
};

// Its version depends only on its content, so all sidecars agree on it.
pb::DiscoveryResponse Respond(const XdsResources& resources, std::size_t type,
                              const Subscription& subscription) {
  pb::DiscoveryResponse response;
  response.set_type_url(kXdsTypeUrls.at(type));
  for (const auto& [name, bytes] : resources.at(type)) {
    if (!subscription.wildcard && !subscription.names.contains(name)) continue;
    pb::Any& resource = *response.add_resources();
    resource.set_type_url(kXdsTypeUrls.at(type));
    resource.set_value(bytes);
  }
  response.set_version_info(
      fmt::format("{:016x}", std::hash<std::string>()(response.SerializeAsString())));
  return response;
}

}  // namespace

// Guarded by the server's mutex.
struct XdsServer::Client {
  std::condition_variable changed;
  std::array<Subscription, kXdsTypeUrls.size()> subscriptions;
  bool news = false;
  bool ended = false;
};

void XdsServer::Offer(XdsResources resources) {
  const std::lock_guard lock(mutex_);
  if (resources_ != nullptr && *resources_ == resources) return;
  resources_ = std::make_shared<const XdsResources>(std::move(resources));
  for (Client* client : clients_) {
    client->news = true;
    client->changed.notify_one();
  }
}

XdsServer::Counts XdsServer::counts() const {
  const std::lock_guard lock(mutex_);
  return {clients_.size(), rejections_};
}

// Nothing is queued: a slow client gets only the newest. What it rejected is not sent again.
void XdsServer::Pump(Client& client, RpcStream& stream) {
  std::array<std::pair<std::uint64_t, std::string>, kXdsTypeUrls.size()> sent;
  for (std::uint64_t nonce = 0;;) {
    std::unique_lock lock(mutex_);
    client.changed.wait(lock, [&] { return client.ended || (client.news && resources_); });
    if (client.ended) return;
    client.news = false;
    const auto resources = resources_;
    const auto subscriptions = client.subscriptions;
    lock.unlock();
    for (std::size_t type = 0; type < subscriptions.size(); ++type) {
      const Subscription& subscription = subscriptions.at(type);
      if (subscription.edition == 0) continue;
      pb::DiscoveryResponse response = Respond(*resources, type, subscription);
      const std::pair news(subscription.edition, response.version_info());
      if (std::exchange(sent.at(type), news) == news) continue;
      response.set_nonce(std::to_string(++nonce));
      if (!stream.Write(response)) return stream.Cancel();
    }
  }
}

Status XdsServer::Serve(RpcStream& stream) {
  Client client;
  {
    const std::lock_guard lock(mutex_);
    if (clients_.size() >= kClientsMax) {
      return Error(ErrorCode::kBusy, fmt::format("{} xDS clients are connected", kClientsMax));
    }
    clients_.insert(&client);
  }
  std::thread writer([&] { Pump(client, stream); });
  Status outcome;
  bool complained = false;
  for (pb::DiscoveryRequest request; stream.Read(request);) {
    const auto url = std::ranges::find(kXdsTypeUrls, request.type_url());
    if (url == kXdsTypeUrls.end()) continue;
    request.clear_node();
    const bool rejected = request.has_error_detail();
    if (rejected && !std::exchange(complained, true)) {
      Log(LogLevel::kWarning, "an xDS client rejected {}: {}", *url,
          Tidy(request.error_detail().message()));
    }
    request.clear_error_detail();
    if (request.ByteSizeLong() > kNamesBytesMax) {
      outcome = Error(ErrorCode::kInvalid, "the request names too many resources");
      break;
    }
    const auto type = static_cast<std::size_t>(url - kXdsTypeUrls.begin());
    const std::lock_guard lock(mutex_);
    rejections_ += rejected ? 1 : 0;
    Subscription& subscription = client.subscriptions.at(type);
    const std::uint64_t before = subscription.edition;
    subscription.Take(request, type);
    client.news = client.news || subscription.edition != before;
    client.changed.notify_one();
  }
  {
    const std::lock_guard lock(mutex_);
    clients_.erase(&client);
    client.ended = true;
    client.changed.notify_one();
  }
  writer.join();
  return outcome;
}

}  // namespace ark::gray
