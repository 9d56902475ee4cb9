// The formats of docs/formats/rdma.md.

#include "base/codec.h"
#include "proto/dialer.h"
#include "rdma/setting.h"
#include "rdma/terms.h"
#include "tests/support/results.h"

namespace ark {
namespace {

TEST(RdmaFormat, TheTermsAreTheseBytesAndNoOthersAreTaken) {
  const std::string golden("ARKD\x01\x00\x20\x00\x00\x40\x00\x00", 12);
  EXPECT_EQ(AsText(BytesOf(rdma::Terms())), golden);
  EXPECT_OK(rdma::CheckTerms(AsBytes(golden + std::string(44, '\0'))));
  EXPECT_TRUE(FailsWith(rdma::CheckTerms(AsBytes(golden).first(11)), ErrorCode::kInvalid));
  for (std::size_t at = 0; at < golden.size(); ++at) {
    std::string other = golden;
    ++other[at];
    EXPECT_TRUE(FailsWith(rdma::CheckTerms(AsBytes(other)),
                          at < 4 ? ErrorCode::kInvalid : ErrorCode::kUnsupported));
  }
}

TEST(RdmaFormat, ASettingThatIsCutShortOrNewerIsRefused) {
  const std::string golden = "ark-rdma 1\ninterface eth1\nfallback off\n";
  EXPECT_EQ(EncodeRdmaSetting({"eth1", false}), golden);
  EXPECT_EQ(DecodeRdmaSetting(golden).value(), (RdmaSetting{"eth1", false}));
  for (std::size_t length = 0; length < golden.size(); ++length) {
    EXPECT_FALSE(DecodeRdmaSetting(golden.substr(0, length))) << length;
  }
  EXPECT_FALSE(DecodeRdmaSetting("ark-rdma 2\ninterface eth1\nfallback on\n"));
}

TEST(RdmaFormat, ANoteSaysHowItsConnectionTravels) {
  const std::string golden = "transport 1\ntcp\nfio on a\nno link";
  EXPECT_EQ(EncodeTransportNote("tcp", "fio on a", "no link"), golden);
  EXPECT_EQ(DecodeTransportNote(golden), (TransportUse{false, "tcp", "no link", 1, {"fio on a"}}));
  for (const char* other : {"", "transport 1\n", "transport 2\ntcp\na\nb", "transport 1\npigeon"}) {
    EXPECT_FALSE(DecodeTransportNote(other)) << other;
  }
}

TEST(RdmaFormat, CallersCannotSwellTheStatusOrHideAnotherKindOfConnection) {
  std::vector<TransportUse> uses;
  for (const bool replication : {false, true}) {
    for (const char* transport : {"tcp", "rdma", "none"}) {
      for (int i = 0; i < 100; ++i) {
        const std::string text = std::to_string(i) + std::string(1000, '\x1b');
        AddTransportUse(uses, {replication, transport, text, 1, {text}});
      }
    }
  }
  EXPECT_LE(uses.size(), TransportUse::kKindsMax);
  std::uint32_t connections = 0;
  for (const TransportUse& use : uses) {
    connections += use.connections;
    EXPECT_LE(use.peers.size(), TransportUse::kPeersMax);
    EXPECT_LE(use.reason.size(), TransportUse::kTextBytesMax);
    EXPECT_EQ((use.reason + use.peers.at(0)).find('\x1b'), std::string::npos);
  }
  EXPECT_EQ(connections, 600U);
}

}  // namespace
}  // namespace ark
