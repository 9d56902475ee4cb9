#include "agent/parents.h"

#include "agent/filler.h"
#include "client/restoring/restoring_device.h"
#include "client/restoring/stored_parent.h"

namespace ark {

Task<Result<PointDescriptor>> FindParent(Host& host, VolumeId volume) {
  ARK_CO_ASSIGN(const v1::VolumeAndMap found, co_await host.GetVolume(volume, std::string()));
  if (!found.volume().has_parent()) {
    co_return Error(ErrorCode::kNotFound, "the volume was not restored from a point");
  }
  const std::vector<v1::StoreRecord> stores(found.stores().begin(), found.stores().end());
  const auto locate = [stores, record = found.volume()] { return LocateParent(stores, record); };
  co_return co_await host.slow_workers.Run(locate);
}

Task<bool> IsFilled(Host& host, VolumeId volume) {
  const Result<v1::VolumeAndMap> found = co_await host.GetVolume(volume, std::string());
  co_return found.has_value() && found->volume().parent().filled();
}

std::unique_ptr<BlockDevice> OverParent(std::unique_ptr<BlockDevice> own, Host& host,
                                        const v1::VolumeRecord& record, Duration stall_limit) {
  if (!record.has_parent()) return own;
  const VolumeId volume(record.id());
  const auto locate = [&host, volume] { return FindParent(host, volume); };
  return OpenRestoring(
      host.reactor, std::move(own),
      {.parent_size = record.parent().size(),
       .filled = record.parent().filled(),
       .copy_on_read = false,
       .stall_limit = stall_limit,
       .open_parent = [&host,
                       locate] { return OpenStoredParent(host.reactor, host.network, locate); },
       .is_filled = [&host, volume] { return IsFilled(host, volume); }});
}

}  // namespace ark
