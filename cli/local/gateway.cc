// ark nbd release

#include "cli/local/gateway.h"

#include <fmt/format.h>

#include <algorithm>

#include "cli/command.h"
#include "proto/control/manager_client.h"

namespace ark {

std::vector<NbdClaim> SupersededClaims(std::vector<NbdClaim> claims,
                                       const v1::VolumeList& volumes) {
  std::erase_if(claims, [&](const NbdClaim& claim) {
    const auto volume = std::ranges::find(volumes.volumes(), claim.volume, &v1::VolumeRecord::name);
    return volume == volumes.volumes().end() ||
           (claim.tenure != 0 && claim.tenure == volume->tenure());
  });
  return claims;
}

namespace {

Status Release(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ARK_ASSIGN(std::vector<NbdClaim> claims, ListClaims(call.ark_dir(), name));
  v1::ListVolumesRequest request;
  request.set_name(name);
  ARK_ASSIGN(const v1::VolumeList list,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kListVolumes, request));
  if (list.volumes().empty()) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("volume '{}' does not exist; see 'ark ls'", name));
  }
  claims = SupersededClaims(std::move(claims), list);
  std::vector<std::string> clients(claims.size());
  std::ranges::transform(claims, clients.begin(),
                         [](const NbdClaim& claim) { return claim.client.Describe(); });
  if (!claims.empty()) {
    ARK_TRY(call.Confirm(
        fmt::format("releasing volume '{}' lets {} write over what another writer has left there",
                    name, fmt::join(clients, " and "))));
  }
  for (const NbdClaim& claim : claims) ARK_TRY(RemoveClaim(call.ark_dir(), claim));
  call.Report(Json::Object({{"name", name}, {"released", clients}}),
              claims.empty() ? fmt::format("This host's gateway refuses no client of {}.", name)
                             : fmt::format("The gateway takes writes to {} again.", name));
  return {};
}

const CommandFamily kFamily(Section::kLocalCluster, [] {
  return std::vector<Command>{{"nbd release",
                               "Let the gateway's clients write a volume that another writer took",
                               Release,
                               {Argument("NAME", "The volume")}}};
});

}  // namespace
}  // namespace ark
