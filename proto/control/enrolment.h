#pragma once

// Which credentials a node gets, and how they come to its folder.

#include <string>
#include <vector>

#include "proto/control/credential.h"

namespace ark {

inline constexpr Duration kLifetimeMax = std::chrono::days(3650);
inline constexpr Duration kTokenLifetimeMax = std::chrono::days(7);

// Whether the cluster's authority gives these to a node, or else as one credential.
Status CheckRoles(Role roles, bool of_node);
// One for each role that `token` grants, with new serials.
std::vector<apb::Record> RecordsOfNode(const apb::Record& token);

// A new authority, and these credentials from it. One must be a manager's.
Result<std::vector<Credential>> FoundCluster(std::vector<apb::Record> records);
// Each under its role. The authority's certificate comes last: with it, the folder has them all.
Status SaveCredentials(const std::string& ark_dir, const std::vector<Credential>& credentials);
// The role under which a folder keeps it.
std::string FolderOf(Role roles);
// "NAME (ROLE)". A node that joins again is the same holder, with a further record.
std::string HolderOf(const apb::Record& record);
// Whether it is a storage credential that no chunk server or store has taken up. Nobody renews such
// a one, and nobody need wait for it.
bool IsUnused(const apb::Record& record);

}  // namespace ark
