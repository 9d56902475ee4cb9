#pragma once

// What makes rules sound. Nothing else in switch-ctl is given Rules that have not passed, whether
// they come from a file, a caller or etcd. Every failure is kInvalid, and starts with "FILE:LINE:
// ".

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"
#include "switch-ctl/rules/gray.pb.h"

namespace ark::gray {

// The default, and the header in which `ark` names its account.
inline constexpr const char* kAccountHeader = "x-ark-account";
// Of one service: more than a switch's tables hold, and few enough to store.
inline constexpr std::size_t kRulesMax = 500'000;

Status CheckRules(const Rules& rules);
// That `rules` can stand beside those of another service.
Status CheckBeside(const Rules& rules, const Rules& other);
// For a fault that shows only against the state of the cluster.
Error Fault(const Rules& rules, std::uint32_t line, std::string_view message);

bool ServesPackets(const Rules& rules);
bool ServesCalls(const Rules& rules);
// The second switch that the service is being drained into, if that is its gray target.
const Backend* GraySwitch(const Rules& rules);
// Whether it is one of the service's own switches, and not a gray one.
bool IsHome(const Rules& rules, const std::string& switch_name);
std::optional<std::uint32_t> PortOf(const Backend& backend, const std::string& switch_name);

}  // namespace ark::gray
