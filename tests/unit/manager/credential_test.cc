#include "proto/control/credential.h"

#include <cstdlib>
#include <filesystem>

#include "proto/control/audit_log.h"
#include "proto/control/enrolment.h"
#include "tests/support/results.h"

namespace ark {
namespace {

std::vector<Credential> Found(Role roles) {
  apb::Record node;
  node.set_name("host");
  node.set_grants(static_cast<std::uint32_t>(roles));
  node.set_renew_every_ns(kRenewEveryByDefault.count());
  return FoundCluster(RecordsOfNode(node)).value();
}

TEST(Credential, HoldsOnlyTheSecretsOfItsRole) {
  for (const Credential& made : Found(Role::kAnyMember)) {
    const auto read = DecodeCredential(EncodeCredential(made));
    ASSERT_OK(read);
    const Identity& identity = read->identity;
    EXPECT_EQ(identity.role, made.identity.role);
    EXPECT_EQ(identity.serial, made.identity.serial);
    EXPECT_EQ(identity.expires, made.identity.expires);
    EXPECT_EQ(read->body.authority_key().empty(), !identity.Is(Role::kManager));
    EXPECT_EQ(read->body.keys().empty(), !identity.Is(Role::kStorage));
    const HostClaim claim = DecodeTicket(read->body.ticket())->claim.host;
    EXPECT_EQ(claim.holder, identity.serial);
    EXPECT_EQ(claim.power == Power::kSurvey,
              identity.Is(Role::kReadOnly | Role::kManager | Role::kSwitch));
  }
}

TEST(Credential, KeepsItsFormatAndRefusesAnother) {
  Credential credential{.revocations = "1", .certificate = "2", .authority = "3", .key = "4"};
  credential.body.mutable_standing()->set_revision(7);
  EXPECT_EQ(EncodeCredential(credential),
            "1234-----BEGIN ARK CREDENTIAL-----\nCAESAggH\n-----END ARK CREDENTIAL-----\n");
  EXPECT_TRUE(FailsWith(DecodeCredential(EncodePem("ARK CREDENTIAL", "\x08\x02")),
                        ErrorCode::kUnsupported, "format 2"));
  const std::string whole = EncodeCredential(Found(Role::kManager)[0]);
  for (std::size_t size = 0; size < whole.size() - 1; size += 7) {
    EXPECT_FALSE(DecodeCredential(whole.substr(0, size)));
  }
}

TEST(Credential, NoAddressPassesForARole) {
  const Credential manager = Found(Role::kManager)[0];
  apb::Record record = manager.body.record();
  record.set_role(static_cast<std::uint32_t>(Role::kEtcd));
  record.add_addresses("manager.role.ark");
  EXPECT_TRUE(FailsWith(MintCredential(manager, record), ErrorCode::kInvalid, "not a host's"));
}

TEST(AuditLog, KeepsItsFormatAndItsActsThroughAFloodOfRefusals) {
  std::string folder = testing::TempDir() + "ark-audit-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  SetAuditFolder(folder);
  apb::AuditEntry entry;
  entry.set_time_ns(5);
  entry.set_caller("alice");
  entry.set_act("remove\n\"db\"");
  entry.set_outcome("done");
  WriteAudit(entry);
  EXPECT_EQ(*ReadSmallFile(folder + "/audit.log"),
            R"({"ark_audit":1,"time_ns":5,"caller":"alice","role":"","serial":"","address":"",)"
            R"("act":"remove\n\"db\"","outcome":"done","error":""})"
            "\n");
  entry.set_time_ns(6);
  entry.set_outcome("refused");
  entry.set_act(std::string(5000, 'x'));
  for (int i = 0; i < 2000; ++i) WriteAudit(entry);
  apb::AuditRequest request;
  request.set_limit(5000);
  const apb::AuditReply reply = ReadAudit(request);
  EXPECT_LT(reply.entries_size(), 1100);
  EXPECT_EQ(reply.entries(0).act(), "remove\n\"db\"");
  SetAuditFolder("");
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace ark
