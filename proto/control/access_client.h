#pragma once

// The methods of access.proto.

#include "proto/control/access.pb.h"
#include "proto/control/manager_client.h"

namespace ark {

namespace apb = v1::access;

namespace access_rpc {
// clang-format off
inline constexpr Method<apb::WatchRequest, apb::News> kWatch{"/ark.v1.Access/Watch"};
inline constexpr Method<apb::RefreshRequest, apb::Issued> kRefresh{"/ark.v1.Access/Refresh"};
inline constexpr Method<apb::JoinRequest, apb::Issued> kJoin{"/ark.v1.Access/Join"};
inline constexpr Method<apb::IssueRequest, apb::Issued> kIssue{"/ark.v1.Access/Issue"};
inline constexpr Method<apb::ListRequest, apb::Registry> kList{"/ark.v1.Access/List"};
inline constexpr Method<apb::ChangeRequest, apb::Registry> kChange{"/ark.v1.Access/Change"};
inline constexpr Method<apb::ShortenLockRequest, apb::ShortenLockReply> kShortenLock{"/ark.v1.StoreAdministration/ShortenLock"};
inline constexpr Method<apb::TrustPeersRequest, apb::TrustPeersReply> kTrustPeers{"/ark.v1.StoreAdministration/TrustPeers"};
// clang-format on
}  // namespace access_rpc

}  // namespace ark
