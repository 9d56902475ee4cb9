// ark store new-admin, ark store shorten-lock, ark store trust-peers

#include <fmt/core.h>

#include "base/text/quantities.h"
#include "cli/security/issuing.h"
#include "proto/control/access_client.h"
#include "proto/control/enrolment.h"
#include "proto/credential_path.h"

namespace ark {
namespace {

constexpr Duration kCallLimit = 30s;

// It signs itself, so no manager ever sees its key. The cluster's certificate serves only to tell
// stores from strangers.
Status Create(Invocation& call) {
  ARK_ASSIGN(const std::string name, call.Name("NAME", "holder"));
  const std::string& path = call.Text("--output");
  const std::string published = path + ".crt";
  ARK_TRY(CheckAbsent(path));
  ARK_TRY(CheckAbsent(published));
  Credential credential{.identity = {name, Role::kStoreAdministrator, NewSerial(),
                                     SystemClock().WallNow() + kLifetimeMax},
                        .key = NewKeyPair().secret};
  ARK_ASSIGN(credential.authority,
             ReadSmallFile(call.Has("--ca") ? call.Text("--ca") : AuthorityPath(call.ark_dir())));
  const Result<Identity> authority = ReadIdentity(credential.authority);
  if (!authority || authority->role != Role::kNobody) {
    return Error(ErrorCode::kInvalid, "--ca takes the cluster's credentials/ca.pem");
  }
  ARK_ASSIGN(credential.certificate, CertifySelf(credential.identity, credential.key));
  ARK_TRY(WriteCredential(path, credential));
  ARK_TRY(WritePublicFile(published, credential.certificate));
  call.Report(
      Json::Object({{"name", name}, {"credential", path}, {"certificate", published}}),
      fmt::format("Keep {} away from the cluster's administrators.\nCopy {} to each store's "
                  "folder as administrator.crt, and restart the store.",
                  path, published));
  return {};
}

template <typename Request, typename Response>
Result<Response> AskStore(const Invocation& call, Method<Request, Response> method,
                          const Request& request) {
  Response response;
  const Status asked = RpcChannel::To(call.Text("STORE"), Role::kStorage)
                           ->Call(method.path, request, response, kCallLimit);
  if (asked) return response;
  // A handshake that the other end refuses gives no reason.
  if (asked.Is(ErrorCode::kUnavailable)) {
    Note("A store admits only the administrator.crt that was in its folder when it started.");
  }
  return asked.error();
}

Status ShortenLock(Invocation& call) {
  apb::ShortenLockRequest request;
  ARK_ASSIGN(*request.mutable_name(), call.Name("NAME"));
  ARK_ASSIGN(const Duration lock, call.AsUsage(ParseDuration(call.Text("--to"))));
  request.set_lock_ns(lock.count());
  ARK_TRY(call.Confirm(fmt::format("the history of '{}' may be destroyed sooner", request.name())));
  ARK_ASSIGN(const auto reply, AskStore(call, access_rpc::kShortenLock, request));
  call.Report(
      Json::Object({{"name", request.name()}, {"histories", reply.histories()}}),
      fmt::format("This store locks {0} for at most {1}. Do the same at the others, and then "
                  "run 'ark policy set {0} --lock {1}'.",
                  request.name(), FormatDuration(lock)));
  return {};
}

Status TrustPeers(Invocation& call) {
  ARK_ASSIGN(const Duration time, call.AsUsage(ParseDuration(call.Text("--for"))));
  apb::TrustPeersRequest request;
  request.set_time_ns(time.count());
  ARK_TRY(AskStore(call, access_rpc::kTrustPeers, request));
  call.Report(Json::Object({{"seconds", time}}),
              fmt::format("For {}, other stores' copies may replace locked histories here.",
                          FormatDuration(time)));
  return {};
}

const CommandFamily kFamily(Section::kOperations, [] {
  const Parameter store = Argument("STORE", "Its HOST:PORT, from 'ark store ls'");
  return std::vector<Command>{
      {"store new-admin",
       "Make a credential for the stores' own administrator",
       Create,
       {Argument("NAME", "Its holder"),
        Option("--output", "FILE", "For ARK_CREDENTIAL; FILE.crt is for the stores").Required(),
        Option("--ca", "FILE", "The cluster's ca.pem, if this host has not joined")}},
      {"store shorten-lock",
       "As a store's administrator, shorten a volume's lock there",
       ShortenLock,
       {store, Argument("NAME", "The volume"),
        Option("--to", "DURATION", "0 lifts it").Required()}},
      {"store trust-peers",
       "As a store's administrator, let it repair locked histories from others",
       TrustPeers,
       {store, Option("--for", "DURATION", "0 ends it").Default("1h")}}};
});

}  // namespace
}  // namespace ark
