#include "cli/gray/sidecars.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "cli/address_list.h"

namespace ark::gray {
namespace {

// A sidecar that hangs must not hold up a rollback for long. Large rules take longer.
constexpr Duration kCallLimit = 10s;
constexpr Duration kLimitPerMiB = 20s;

}  // namespace

Result<Sidecars> Sidecars::Named(std::vector<std::string> given) {
  if (const char* variable = std::getenv("ARK_SIDECARS"); given.empty() && variable != nullptr) {
    given.emplace_back(variable);
  }
  Sidecars sidecars;
  for (const std::string& address : SplitAddresses(given)) {
    sidecars.channels_.push_back(RpcChannel::To(address, Role::kSwitch));
  }
  if (!sidecars.channels_.empty()) return sidecars;
  return Error(ErrorCode::kInvalid,
               "no sidecar is named; set ARK_SIDECARS to the HOST:PORT at which ark-switch "
               "listens, or to several with commas between them");
}

Status Sidecars::CallAny(const char* path, const RpcMessage& request, RpcMessage& response) {
  const Duration limit =
      kCallLimit + kLimitPerMiB * static_cast<int>(request.ByteSizeLong() >> 10) / 1024;
  std::vector<std::string> causes;
  while (causes.size() < channels_.size()) {
    Status outcome = channel()->Call(path, request, response, limit);
    if (!outcome.Is(ErrorCode::kUnavailable) && !outcome.Is(ErrorCode::kTimedOut)) return outcome;
    causes.push_back(outcome.error().message());
    std::ranges::rotate(channels_, channels_.begin() + 1);
  }
  return Error(ErrorCode::kUnavailable,
               fmt::format("no sidecar could answer ({}); see that ark-switch and etcd run",
                           fmt::join(causes, "; ")));
}

}  // namespace ark::gray
