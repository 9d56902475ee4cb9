// Stands in for rados_backend.cc in a build without the option `rados`.

#include "client/rados/rados_backend.h"

namespace ark {
namespace {

Error NotBuilt() {
  return {ErrorCode::kUnsupported,
          "this Ark was built without Ceph; install librados-dev, and build with -Drados=enabled"};
}

}  // namespace

// NOLINTBEGIN(performance-unnecessary-value-param): the real ones keep their arguments.
Result<std::unique_ptr<Backend>> OpenRadosBackend(Reactor& /*reactor*/, ClusterId /*cluster*/,
                                                  ceph::Locator /*locator*/,
                                                  std::uint64_t /*shard_bytes*/,
                                                  AskAccess /*ask*/) {
  return NotBuilt();
}

Task<Result<ceph::Locator>> FindCephPool(Reactor& /*reactor*/, ceph::Locator /*named*/,
                                         Duration /*limit*/) {
  co_return NotBuilt();
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace ark
