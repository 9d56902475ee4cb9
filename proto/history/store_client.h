#pragma once

#include <memory>
#include <string>

#include "proto/history/store_api.h"

namespace ark {

// The store whose gRPC service is at `address`. Nothing is contacted until it is needed, and every
// call has a deadline.
std::shared_ptr<StoreApi> ConnectStore(const std::string& address);
// The same, for a store that is not expected to answer: a query gives up after a moment.
std::shared_ptr<StoreApi> ConnectDownStore(const std::string& address);

}  // namespace ark
