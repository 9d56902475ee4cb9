#include "client/restoring/stored_parent.h"

#include "client/point/point_device.h"

namespace ark {

Task<Result<std::shared_ptr<BlockDevice>>> OpenStoredParent(Loop& loop, Network& network,
                                                            LocateParentTask locate) {
  ARK_CO_ASSIGN(PointDescriptor point, co_await locate());
  const PointOptions options{.stall_limit = 3s, .relocate = std::move(locate)};
  ARK_CO_ASSIGN(std::shared_ptr<BlockDevice> device,
                co_await OpenPoint(loop, network, std::move(point), options));
  co_return device;
}

}  // namespace ark
