#pragma once

// The methods that ark-switch serves.

#include "switch-ctl/rules/gray.pb.h"

namespace ark::gray::rpc {

template <typename Request, typename Response>
struct Method {
  const char* path;
};

inline constexpr Method<ApplyRequest, Plan> kPlan{"/ark.gray.Releases/MakePlan"};
inline constexpr Method<ApplyRequest, Plan> kApply{"/ark.gray.Releases/Apply"};
inline constexpr Method<ChangeRequest, Rollout> kPromote{"/ark.gray.Releases/Promote"};
inline constexpr Method<ChangeRequest, Rollout> kRollBack{"/ark.gray.Releases/RollBack"};
inline constexpr Method<ChangeRequest, Rollout> kRemove{"/ark.gray.Releases/Remove"};
inline constexpr Method<ChangeRequest, Overview> kGetOverview{"/ark.gray.Releases/GetOverview"};
inline constexpr Method<Question, Answer> kExplain{"/ark.gray.Releases/Explain"};
inline constexpr const char* kDiscover =
    "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources";

}  // namespace ark::gray::rpc
