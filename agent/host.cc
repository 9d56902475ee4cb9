#include "agent/host.h"

#include "rdma/setting.h"

namespace ark {

Task<Result<v1::VolumeAndMap>> Host::GetVolume(VolumeId id, std::string volume_name,
                                               Duration limit) {
  v1::GetVolumeRequest request;
  request.set_id(id.value);
  request.set_name(std::move(volume_name));
  ARK_CO_ASSIGN(v1::VolumeAndMap found, co_await Call(manager_rpc::kGetVolume, request, limit));
  ARK_CO_TRY(LearnMap(found.map()));
  co_return found;
}

Status Host::LearnMap(std::string_view encoded) {
  ARK_ASSIGN(ClusterMap map, DecodeMap(encoded));
  if (cluster) {
    cluster->OfferMap(std::move(map));
  } else {
    cluster.emplace(reactor, network, std::move(map));
    cluster->UseRdma(OpenRdma(reactor, ark_dir));
  }
  return {};
}

Settings SettingsOf(const v1::VolumeRecord& record) {
  return {.protect = record.protect() ? 1U : 0U,
          .iops_limit = record.iops_limit(),
          .bytes_per_second_limit = record.bytes_per_second_limit()};
}

VolumeInfo InfoOf(const v1::VolumeRecord& record) {
  return {.lease = {.volume = VolumeId(record.id())},
          .size = record.size(),
          .parent_size = record.parent().filled() ? 0 : record.parent().size(),
          .settings = SettingsOf(record)};
}

}  // namespace ark
