#pragma once

// What a host asks of Ceph's monitors about a namespace. The calls block.

#include "client/backend.h"
#include "client/rados/connection.h"

namespace ark::ceph {

// With a key that is good for this namespace alone. It is made the first time.
Result<Access> AccessTo(const Context& context, bool writing);
Status RemoveKeys(const Context& context);
Result<PoolReport> AskHealth(const Context& context, std::int64_t pool);

}  // namespace ark::ceph
