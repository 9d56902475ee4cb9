#include "proto/control/manager_client.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>
#include <thread>

#include "base/fd.h"
#include "base/random_id.h"
#include "proto/cluster_folder.h"
#include "proto/control/credential.h"
#include "proto/control/credential_keeper.h"
#include "proto/control/manager_route.h"

namespace ark {
namespace {

constexpr int kConfigVersion = 1;
// With several managers, one that hangs must not use up the caller's whole limit.
constexpr Duration kAttemptLimit = 3s;
constexpr Duration kRetryDelay = 50ms;

struct Route {
  std::string how;
  std::function<Result<std::shared_ptr<RpcChannel>>()> open;
  std::once_flag opened{};
  Result<std::shared_ptr<RpcChannel>> channel{};
};
// Never destroyed: calls may go on while the process exits.
Route* route = nullptr;

// The channel takes the managers in turn, so trying again finds the one that leads.
Status CallRouted(const char* path, const RpcMessage& request, RpcMessage& response,
                  BootTime deadline) {
  std::call_once(route->opened, [] { route->channel = route->open(); });
  Status outcome = route->channel ? Status() : route->channel.error();
  while (route->channel) {
    const Duration left = std::max<Duration>(deadline - SystemClock().Now(), kRetryDelay);
    outcome = (*route->channel)->Call(path, request, response, left);
    const bool later = outcome.Is(ErrorCode::kBehind) || outcome.Is(ErrorCode::kTimedOut);
    if (!later && !outcome.Is(ErrorCode::kUnavailable)) return outcome;
    if (!later || SystemClock().Now() + kRetryDelay >= deadline) break;
    std::this_thread::sleep_for(kRetryDelay);
  }
  return Error(ErrorCode::kUnavailable,
               fmt::format("{}, which failed: {}. Unset it to call the managers directly",
                           route->how, outcome.error().message()));
}

}  // namespace

void RouteManagerCalls(std::string how, std::function<Result<std::shared_ptr<RpcChannel>>()> open) {
  route = new Route{std::move(how), std::move(open)};
}

Result<std::vector<std::string>> ReadClusterConfig(const std::string& ark_dir) {
  const std::string path = ConfigPath(ark_dir);
  std::ifstream file(path);
  if (!file) {
    if (errno != ENOENT) return Error::FromErrno(errno, "cannot read " + path);
    return Error(ErrorCode::kUnavailable,
                 fmt::format("the cluster is not running: {} does not exist; start one with `ark "
                             "up`, or set ARK_DIR to a cluster's folder",
                             path));
  }
  std::string text;
  std::getline(file, text, '\0');
  const auto config = nlohmann::json::parse(text, nullptr, false);
  const Error damaged(
      ErrorCode::kInvalid,
      fmt::format(R"({} is damaged; it should read {{"version": 1, "managers": ["HOST:PORT"]}})",
                  path));
  if (!config.is_object() || !config.contains("version")) return damaged;
  if (config["version"] != kConfigVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("{} has format {}; this program reads format {}", path,
                             config["version"].dump(), kConfigVersion));
  }
  if (!config.contains("managers") || !config["managers"].is_array()) return damaged;
  std::vector<std::string> managers;
  for (const auto& manager : config["managers"]) {
    if (!manager.is_string()) return damaged;
    managers.push_back(manager.get<std::string>());
  }
  if (managers.empty()) return damaged;
  return managers;
}

Status WriteClusterConfig(const std::string& ark_dir, const std::vector<std::string>& managers) {
  const nlohmann::ordered_json config{{"version", kConfigVersion}, {"managers", managers}};
  const std::string text =
      config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
  const std::string path = ConfigPath(ark_dir);
  const std::string draft = fmt::format("{}.{}", path, getpid());
  const Fd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644));
  if (file.get() < 0 || write(file.get(), text.data(), text.size()) != std::ssize(text) ||
      fsync(file.get()) != 0 || rename(draft.c_str(), path.c_str()) != 0) {
    const Error error = Error::FromErrno(errno, "cannot write " + path);
    unlink(draft.c_str());
    return error;
  }
  return {};
}

std::uint64_t NewRequestId() { return RandomId(); }

Result<std::vector<std::string>> ManagerClient::Addresses() {
  std::vector<std::string> addresses = addresses_;
  if (addresses.empty()) {
    Result<std::vector<std::string>> listed = ReadClusterConfig(ark_dir_);
    // A workstation has a credential, and no cluster.json.
    const auto own = OwnCredential();
    if (listed.Is(ErrorCode::kUnavailable) && own && !own->managers().empty()) {
      listed = own->managers();
    }
    ARK_ASSIGN(addresses, std::move(listed));
  }
  const std::lock_guard lock(mutex_);
  std::erase_if(channels_,
                [&](const auto& entry) { return std::ranges::count(addresses, entry.first) == 0; });
  std::ranges::rotate(addresses, std::ranges::find(addresses, leader_));
  return addresses;
}

std::shared_ptr<RpcChannel> ManagerClient::ChannelTo(const std::string& address) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<RpcChannel>& channel = channels_[address];
  if (!channel) channel = RpcChannel::To(address, {.server = Role::kManager, .standing = true});
  return channel;
}

Status ManagerClient::CallLeader(const char* path, const RpcMessage& request, RpcMessage& response,
                                 Duration limit) {
  const BootTime deadline = SystemClock().Now() + limit;
  // Calls about credentials depend on who makes them, so no front can pass them on.
  if (route != nullptr && addresses_.empty() &&
      !std::string_view(path).starts_with("/ark.v1.Access/")) {
    Status outcome = CallRouted(path, request, response, deadline);
    if (outcome) AfterManagerCall(*this);
    return outcome;
  }
  for (;;) {
    ARK_ASSIGN(const std::vector<std::string> addresses, Addresses());
    std::vector<std::string> causes;
    bool worth_waiting = false;
    for (const std::string& address : addresses) {
      const Duration left = std::max<Duration>(deadline - SystemClock().Now(), kRetryDelay);
      Status outcome = ChannelTo(address)->Call(
          path, request, response, addresses.size() > 1 ? std::min(left, kAttemptLimit) : left);
      const bool later = outcome.Is(ErrorCode::kBehind) || outcome.Is(ErrorCode::kTimedOut);
      if (!later && !outcome.Is(ErrorCode::kUnavailable)) {
        AfterManagerCall(*this);
        const std::lock_guard lock(mutex_);
        leader_ = address;
        return outcome;
      }
      worth_waiting = worth_waiting || later;
      causes.push_back(outcome.error().message());
    }
    if (!worth_waiting) {
      return Error(ErrorCode::kUnavailable,
                   fmt::format("the cluster is not running, or its manager does not answer ({}); "
                               "see `ark status`, or start it with `ark up`",
                               fmt::join(causes, "; ")));
    }
    if (SystemClock().Now() + kRetryDelay >= deadline) {
      return Error(ErrorCode::kUnavailable,
                   fmt::format("no manager could serve the request ({}); see `ark status`",
                               fmt::join(causes, "; ")));
    }
    std::this_thread::sleep_for(kRetryDelay);
  }
}

}  // namespace ark
