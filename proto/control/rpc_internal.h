#pragma once

// Between rpc.cc, which has the channels, and rpc_server.cc.

#include <string_view>

namespace ark::rpc_internal {

// A peer that vanishes without a reset is given up after twice this.
inline constexpr int kKeepaliveMs = 20'000;
// Our error code travels in the status details, after this.
inline constexpr std::string_view kCodePrefix = "ark:";
// Metadata. A call has "OLDEST-NEWEST", which etcd ignores, and its answer the version agreed on.
inline constexpr const char* kVersionsKey = "ark-versions";
inline constexpr const char* kVersionKey = "ark-version";
// A manager's answer has the revision of its standing, by which a command knows that it is behind.
inline constexpr const char* kRevisionKey = "ark-revision";

void PrepareGrpc();

}  // namespace ark::rpc_internal
