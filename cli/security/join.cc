// ark cluster init, ark node token, ark node join

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

#include "base/text/quantities.h"
#include "base/text/times.h"
#include "cli/local/membership.h"
#include "cli/security/issuing.h"
#include "proto/control/access_client.h"
#include "proto/control/credential_keeper.h"
#include "proto/control/enrolment.h"
#include "proto/credential_path.h"

namespace ark {
namespace {

constexpr Role kFounderRoles = Role::kAdministrator | Role::kHypervisor | Role::kSnapshotRemover |
                               Role::kManager | Role::kStorage;

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Two agents of one name would each take the other's writers for dead.
Status CheckNameIsFree(const std::string& ark_dir, const std::string& name) {
  ARK_ASSIGN(const auto status, ManagerClient(ark_dir).Call(manager_rpc::kGetStatus, {}));
  for (const v1::MemberStatus& member : status.members()) {
    if (member.role() != "agent" || member.name() != name) continue;
    return Error(ErrorCode::kExists,
                 fmt::format("the cluster already has a node '{0}'; choose another name, add "
                             "--again if the token is for that node, or if it is gone run 'ark "
                             "node rm {0}'",
                             name));
  }
  return {};
}

Status MakeToken(Invocation& call) {
  apb::Record record;
  ARK_ASSIGN(*record.mutable_name(), call.Name("NODE", "node"));
  ARK_ASSIGN(Role roles, GivenRoles(call, /*of_node=*/true));
  if (Overlap(roles, Role::kAdministrator) && Overlap(roles, Role::kHypervisor)) {
    roles = roles | Role::kSnapshotRemover;
  }
  ARK_ASSIGN(const Duration lifetime, call.Interval("--valid-for"));
  if (lifetime < 1s || lifetime > kTokenLifetimeMax) {
    return call.WrongUsage("--valid-for takes from 1s to 7d");
  }
  ARK_ASSIGN(const Duration renewal, GivenRenewal(call));
  record.set_role(static_cast<std::uint32_t>(Role::kJoiner));
  record.set_grants(static_cast<std::uint32_t>(roles));
  record.set_renew_every_ns(renewal.count());
  if (!call.Has("--again")) ARK_TRY(CheckNameIsFree(call.ark_dir(), record.name()));
  if (call.Has("--output")) ARK_TRY(CheckAbsent(call.Text("--output")));
  ARK_ASSIGN(const Credential token, RequestCredential(call.ark_dir(), record, lifetime));
  Json json = Json::Object({{"name", record.name()}, {"expires", token.identity.expires}});
  if (!call.Has("--output")) {
    json.Set("token", EncodeCredential(token));
    call.Report(json, EncodeCredential(token));
    return {};
  }
  ARK_TRY(WriteCredential(call.Text("--output"), token));
  call.Report(
      json, fmt::format("Before {}, run on {}: ark node join --token {} --address ITS_IP",
                        FormatTime(token.identity.expires), record.name(), call.Text("--output")));
  return {};
}

Result<NodeSettings> GivenNode(Invocation& call) {
  NodeSettings node{
      .rack = call.Text("--rack"), .address = call.Text("--address"), .etcd = call.Text("--etcd")};
  if (node.address.empty() && !call.Has("--credentials-only")) {
    return call.WrongUsage("--address is required: where the other nodes reach this one");
  }
  if (node.address.find(':') != std::string::npos && !node.address.ends_with(']')) {
    return call.WrongUsage(
        "--address takes an IP address without a port, such as 10.0.0.5 or [fd00::5]");
  }
  ARK_ASSIGN(node.manager_port, call.Number("--port", 1, UINT16_MAX));
  return node;
}

void AddOwnManager(const NodeSettings& node, std::vector<std::string>& managers) {
  const std::string own = fmt::format("{}:{}", node.address, node.manager_port);
  if (!node.address.empty() && std::ranges::count(managers, own) == 0) managers.push_back(own);
}

Status Finish(Invocation& call, const NodeSettings& node, const std::vector<std::string>& managers,
              bool start) {
  const Json json = Json::Object({{"name", node.host}, {"managers", managers}});
  if (!start) {
    call.Report(json, fmt::format("The credentials of node {} are in {}/credentials.", node.host,
                                  call.ark_dir()));
    return {};
  }
  UseCommandCredential(call.ark_dir());
  ARK_TRY(CreateNode(call.ark_dir(), node, managers));
  call.Report(json,
              fmt::format("Node {} is up. Next: 'ark device add', 'ark store add' and 'ark "
                          "pool create'.\nOther hosts join with a token from 'ark node token'.",
                          node.host));
  return {};
}

// Returns the manager's credential.
Result<Credential> FoundOnce(const std::string& ark_dir, const apb::Record& founder) {
  ARK_ASSIGN(const Fd lock, LockFolder(ark_dir));
  if (!PathExists(AuthorityPath(ark_dir))) {
    ARK_ASSIGN(const std::vector<Credential> credentials, FoundCluster(RecordsOfNode(founder)));
    ARK_TRY(SaveCredentials(ark_dir, credentials));
  }
  auto manager = ReadCredential(CredentialPath(ark_dir, NameOf(Role::kManager)));
  if (!manager.Is(ErrorCode::kNotFound)) return manager;
  return Error(ErrorCode::kExists,
               ark_dir + " has joined a cluster already; set ARK_DIR to another folder");
}

// It may be run again: first for the credentials that etcd needs, then to start.
Status InitCluster(Invocation& call) {
  const std::string& ark_dir = call.ark_dir();
  const bool start = !call.Has("--credentials-only");
  ARK_ASSIGN(NodeSettings node, GivenNode(call));
  node.host = call.Has("--name") ? call.Text("--name") : HostName();
  ARK_TRY(call.AsUsage(CheckName(node.host, "node")));
  ARK_ASSIGN(const Duration renewal, GivenRenewal(call));
  std::vector<std::string> managers = call.All("--manager");
  AddOwnManager(node, managers);
  if (managers.empty()) return call.WrongUsage("give --address, or the managers with --manager");
  if (start && node.etcd.empty())
    return call.WrongUsage("--etcd is required: its client endpoints");
  if (start) ARK_TRY(CheckUnused(ark_dir));
  ARK_TRY(MakePrivateFolder(ark_dir));
  apb::Record founder;
  founder.set_name(node.host);
  founder.set_grants(static_cast<std::uint32_t>(kFounderRoles));
  founder.set_renew_every_ns(renewal.count());
  founder.mutable_managers()->Assign(managers.begin(), managers.end());
  ARK_ASSIGN(const Credential manager, FoundOnce(ark_dir, founder));
  if (call.Has("--name") && manager.identity.name != node.host) {
    return call.WrongUsage(
        fmt::format("this host's credentials name it '{}'", manager.identity.name));
  }
  node.host = manager.identity.name;
  if (!call.Has("--manager")) managers = manager.managers();
  AddOwnManager(node, managers);
  return Finish(call, node, managers, start);
}

Status Redeem(const std::string& ark_dir, const Credential& token,
              const std::vector<std::string>& managers) {
  if (const auto known = ReadSmallFile(AuthorityPath(ark_dir));
      known && *known != token.authority) {
    return Error(ErrorCode::kExists,
                 fmt::format("{} already belongs to another cluster; set ARK_DIR to another folder",
                             ark_dir));
  }
  // Before the token is spent.
  ARK_TRY(MakePrivateFolder(ark_dir));
  if (access(ark_dir.c_str(), W_OK) != 0) return Error::FromErrno(errno, "cannot write " + ark_dir);
  std::vector<KeyPair> keys(RecordsOfNode(token.body.record()).size());
  apb::JoinRequest request;
  for (KeyPair& pair : keys) request.add_public_keys((pair = NewKeyPair()).published);
  UseCredential(token);
  const Result<apb::Issued> issued = ManagerClient(managers).Call(access_rpc::kJoin, request);
  if (!issued && token.identity.expires < SystemClock().WallNow()) {
    return Error(ErrorCode::kDenied, "the token has expired; make another with 'ark node token'");
  }
  ARK_TRY(issued);
  if (keys.empty() || issued->credentials_size() != std::ssize(keys)) {
    return Error(ErrorCode::kInvalid, "the manager's answer does not match the token");
  }
  std::vector<Credential> credentials;
  for (const std::string& text : issued->credentials()) {
    ARK_ASSIGN(Credential credential, DecodeCredential(text));
    credential.key = keys[credentials.size()].secret;
    credentials.push_back(std::move(credential));
  }
  return SaveCredentials(ark_dir, credentials);
}

// The token, or else the credential that an earlier token brought.
Result<Credential> Invitation(Invocation& call) {
  if (!call.Has("--token")) {
    auto joined = ReadCredential(CredentialPath(call.ark_dir(), NameOf(Role::kHypervisor)));
    if (!joined.Is(ErrorCode::kNotFound)) return joined;
    return call.WrongUsage("--token is required: a file from 'ark node token', or - for stdin");
  }
  if (call.Text("--token").starts_with("-----")) {
    return call.WrongUsage("--token takes a file, or - for stdin: others can read a command line");
  }
  ARK_ASSIGN(Credential token, ReadCredential(call.Text("--token")));
  if (token.identity.role == Role::kJoiner) return token;
  return Error(ErrorCode::kInvalid, "that is a credential, and not a token from 'ark node token'");
}

Status JoinNode(Invocation& call) {
  const std::string& ark_dir = call.ark_dir();
  ARK_ASSIGN(const Credential token, Invitation(call));
  // A node that runs already only gets new credentials, which its daemons take up.
  const bool again = call.Has("--token") && PathExists(LayoutPath(ark_dir));
  const bool start = !again && !call.Has("--credentials-only");
  NodeSettings node;
  if (!again) {
    ARK_ASSIGN(node, GivenNode(call));
  }
  node.host = token.identity.name;
  if (again) {
    ARK_ASSIGN(const std::optional<Layout> layout, LoadLayout(ark_dir));
    if (!layout || HostOf(*layout) != node.host) ARK_TRY(CheckUnused(ark_dir));
  }
  std::vector<std::string> managers = call.All("--manager");
  if (managers.empty()) managers = token.managers();
  if (!node.etcd.empty()) AddOwnManager(node, managers);
  if (start) ARK_TRY(CheckUnused(ark_dir));
  if (call.Has("--token")) {
    const auto roles = static_cast<Role>(token.body.record().grants());
    if (start && !Overlap(roles, Role::kHypervisor)) {
      return call.WrongUsage(
          "a node runs an agent, and the token lacks the role hypervisor; make "
          "another, or add --credentials-only");
    }
    if (!node.etcd.empty() && !Overlap(roles, Role::kManager)) {
      return call.WrongUsage("--etcd runs a manager, and the token lacks that role; make another");
    }
    ARK_TRY(Redeem(ark_dir, token, managers));
  }
  Status finished = Finish(call, node, managers, start);
  if (!finished && call.Has("--token")) {
    Note("The token is spent, and this host has its credentials: try again without --token.");
  }
  return finished;
}

std::vector<Parameter> NodeParameters(const std::vector<Parameter>& more) {
  std::vector<Parameter> parameters{
      Option("--address", "IP", "Where the other nodes reach this one"),
      Option("--etcd", "HOST:PORT,...",
             "etcd's client endpoints; with them, this node runs a manager"),
      RepeatedOption("--manager", "HOST:PORT", "Another node's manager, present or planned"),
      Option("--port", "PORT", "Of this node's manager").Default("7400"),
      Option("--rack", "RACK", "Where the host stands"),
      Flag("--credentials-only", "Start nothing, as where systemd runs the daemons")};
  parameters.insert(parameters.begin(), more.begin(), more.end());
  return parameters;
}

const CommandFamily kFamily(Section::kOperations, [] {
  return std::vector<Command>{
      {"cluster init", "Start a cluster of many hosts, with this one first", InitCluster,
       NodeParameters({Option("--name", "NODE", "By default the host's name"), RenewalOption()})},
      {"node token",
       "Make a token with which one host can join, once",
       MakeToken,
       {Argument("NODE", "The name that the host gets"),
        Option("--role", "ROLE,...", "Also manager, administrator, snapshot-remover or switch")
            .Default("hypervisor,storage"),
        Option("--output", "FILE", "Instead of stdout"),
        Option("--valid-for", "DURATION", "Of the token").Default("1h"), RenewalOption(),
        Flag("--again", "For a node that has joined before")}},
      {"node join", "Add this host to a cluster", JoinNode,
       NodeParameters({Option("--token", "FILE", "From 'ark node token'; - for stdin")})}};
});

}  // namespace
}  // namespace ark
