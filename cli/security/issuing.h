#pragma once

// What the commands that make credentials share.

#include <string>

#include "cli/command.h"
#include "proto/control/credential.h"

namespace ark {

// From a list with commas in --role.
Result<Role> GivenRoles(Invocation& call, bool of_node);
Parameter RenewalOption();
// From that option.
Result<Duration> GivenRenewal(Invocation& call);

// From the managers, with a key that never leaves this process. `lifetime` is of a token, or of a
// credential that is not renewed.
Result<Credential> RequestCredential(const std::string& ark_dir, const apb::Record& record,
                                     Duration lifetime);
// kExists, since a credential that is overwritten is lost.
Status CheckAbsent(const std::string& path);

}  // namespace ark
