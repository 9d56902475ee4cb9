#include <string>
#include <vector>

#include "switch-ctl/rules/check.h"
#include "switch-ctl/rules/notation.h"
#include "switch-ctl/rules/rules_file.h"
#include "tests/support/results.h"

namespace ark::gray {
namespace {

// What is appended to it starts on line 20.
constexpr const char* kPreamble = R"(service = "gateway"
switch = "tor1"
vip = "192.0.2.10"
[health]
port = 80
[[stable]]
address = "10.0.1.1"
mac = "02:00:00:00:01:0a"
switch-port = 1
api = "10.0.1.1:7400"
[[gray]]
address = "10.0.1.2"
mac = "02:00:00:00:01:0b"
switch-port = 2
api = "10.0.1.2:7400"
[accounts]
acme = [100, 101]
[guests]
build = { tenant = 7, address = "10.0.0.5" }
)";
constexpr const char* kStages = R"([[stage]]
guests = ["build"]
flows = [{ tenant = 8, tcp = "10.0.0.1:4000 -> 10.0.0.2:80" }]
hold = "10m"
[[stage]]
tenants = [7, 8, 9]
accounts = ["acme"]
headers = ["x-canary: yes"]
percent = 10
[[stage]]
everyone = true
[[probe]]
http = "http://192.0.2.10/health"
)";

std::string Replaced(std::string text, std::string_view from, std::string_view to) {
  EXPECT_NE(text.find(from), std::string::npos) << from;
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
  return text;
}

TEST(RulesFile, ReadsTheSameHoweverItWasSavedOrSpelt) {
  const std::string text = std::string(kPreamble) + kStages;
  const auto plain = ParseRules(text, "f");
  ASSERT_OK(plain);
  EXPECT_EQ(plain->stable(0).check(), "10.0.1.1:80");
  EXPECT_EQ(plain->stable(0).mac(), 0x02000000010a);
  EXPECT_EQ(plain->stages(0).hold_ms(), 600'000);
  EXPECT_EQ(Describe(plain->stages(1)), "3 tenants, account 'acme', header 'x-canary: yes', 10%");
  EXPECT_EQ(plain->probes(0).address() + plain->probes(0).http_path(), "192.0.2.10:80/health");

  std::vector<std::string> variants{"\xEF\xBB\xBF" + Replaced(text, "\n", " \t\r\n")};
  for (const auto& [from, to] : std::vector<std::pair<const char*, const char*>>{
           {" ", "\xC2\xA0"},
           {"\"", "'"},
           {"\"gateway\"", "\" gateway \""},
           {"\"192.0.2.10\"", "[\"192.0.2.10/32\"]"},
           {"[[stable]]", "[stable]"},
           {"02:00:00:00:01:0a", "02-00-00-00-01-0A"},
           {"02:00:00:00:01:0a", "0200.0000.010a"},
           {"port = 80", "port = \"80\""},
           {"[\"build\"]", "\"build\""},
           {"[\"build\"]", "{ tenant = 7, address = \"10.0.0.5/32\" }"},
           {" -> ", ">"},
           {"\"10m\"", "600"},
           {"[7, 8, 9]", "\"7 - 9\""},
           {"[7, 8, 9]", "[\"07\", 0x8, \"0x9\",]"},
           {"x-canary: yes", "X-Canary=yes"},
           {"percent = 10", "percent = \"10 %\""},
           {"percent = 10", "percent = 10.0"}}) {
    variants.push_back(Replaced(text, from, to));
  }
  for (const std::string& variant : variants) {
    const auto rules = ParseRules(variant, "f");
    ASSERT_OK(rules) << variant;
    EXPECT_EQ(rules->SerializeAsString(), plain->SerializeAsString()) << variant;
  }
}

TEST(RulesFile, AnOverlapNamesBothLines) {
  for (const auto& [first, second] : std::vector<std::pair<std::string, std::string>>{
           {"tenants = 7", "tenants = '5-9'"},
           {"tenants = 7", "guests = 'build'"},
           {"accounts = 'acme'", "tenants = 101"},
           {"accounts = 'acme'", "accounts = 'acme'"},
           {"shards = 7", "tenants = 71"},
           {"shards = '0-9'", "shards = 9"},
           {"guests = { tenant = 7, address = '10.0.0.0/24' }", "guests = 'build'"},
           {"guests = 'build'", "flows = { tenant = 7, tcp = '10.0.0.9:1 -> 10.0.0.5:2' }"},
           {"flows = { tenant = 7, tcp = '10.0.0.1:1 -> 10.0.0.2:2' }",
            "flows = { tenant = 7, tcp = '10.0.0.2:2 -> 10.0.0.1:1' }"},
           {"headers = 'a: b'", "headers = 'A=b'"}}) {
    const std::string stages = "[[stage]]\n" + first + "\n[[stage]]\n" + second;
    const auto rules = ParseRules(kPreamble + stages, "f");
    EXPECT_TRUE(FailsWith(rules, ErrorCode::kInvalid, "f:23: ")) << stages;
    EXPECT_TRUE(FailsWith(rules, ErrorCode::kInvalid, "on line 21, which already")) << stages;
  }
  // Within a stage, the order does not matter.
  EXPECT_TRUE(FailsWith(
      ParseRules(kPreamble + std::string("[[stage]]\nguests = 'build'\ntenants = 7"), "f"),
      ErrorCode::kInvalid, "f:21: guest 10.0.0.5 of tenant 7 overlaps tenant 7 on line 22"));
}

TEST(RulesFile, AMistakeIsNamedWithItsLine) {
  struct Case {
    const char* from;
    const char* to;
    const char* saying;
  };
  for (const Case& each : std::vector<Case>{
           {"service = \"gateway\"", "", "f:1: the key 'service' is missing"},
           {"switch = \"tor1\"", "", "f:1: give both 'vip' and the 'switch'"},
           {"switch = \"tor1\"", "version = 1.10", "f:2: put the version in quotes"},
           {"\"192.0.2.10\"", "192.0.2.10", "f:3: cannot read 'vip = 192.0.2.10'"},
           {"\"192.0.2.10\"", "\"2001:db8::1\"", "f:3: '2001:db8::1' is not an IPv4"},
           {"\"192.0.2.10\"", "\"192.0.2.010\"", "f:3: '192.0.2.010' is not an IPv4"},
           {"\"192.0.2.10\"", "\"10.0.1.2\"", "f:11: address 10.0.1.2 is already on line 3"},
           {"port = 80", "interval = 0", "f:4: 'interval' and 'timeout' must be"},
           {"01:0a", "01", "f:8: '02:00:00:00:01' is not a MAC"},
           {"switch-port = 1", "switch_port = 1",
            "f:9: unknown key 'switch_port' in a backend; the "
            "nearest valid key is 'switch-port'"},
           {"switch-port = 1", "switch-port = { tor2 = 1 }", "f:6: backend '10.0.1.1' needs a "},
           {"switch-port = 2", "switch-port = 2\nswitch = 'tor2'", "f:11: a switch must be the"},
           {"10.0.1.2:7400", "gray.example:7400", "f:15: 'gray.example:7400' is not a numeric"},
           {"[100, 101]", "[100]\nzeta = 100",
            "f:18: tenant 100 already belongs to account 'acme'"},
           {"10.0.0.5\"", "10.0.0.5/24\"",
            "f:19: '10.0.0.5/24' is not a network: write 10.0.0.0/24"},
           {"[\"build\"]", "[\"biuld\"]", "f:21: [guests] has no 'biuld'; the nearest is 'build'"},
           {"tenant = 8", "tenant = 0", "f:22: a flow with no tenant is plain IP"},
           {"\"10m\"", "\"soon\"", "f:23: "},
           {"[7, 8, 9]", "[7,\n-8]", "f:26: '-8' is not a tenant"},
           {"[7, 8, 9]", "4294967296", "f:25: '4294967296' is not a tenant"},
           {"[7, 8, 9]", "'9-7'", "f:25: '9-7' runs backwards"},
           {"[7, 8, 9]", "'0-4294967295'", "f:25: more than 500000 rules"},
           {"x-canary", "x-ark-account", "f:27: that header names the account"},
           {"percent = 10", "percent = \"0,5\"", "f:28: '0,5' is not a percentage"},
           {"percent = 10", "percent = nan", "f:28: 'nan' is not a percentage"},
           {"everyone = true", "percent = 10", "f:29: a stage only widens: give more than 10%"},
           {"everyone = true", "everyone = 'yes'", "f:30: give true or false"},
           {"everyone = true", "everyone = false", "f:29: stage '3' selects nothing"},
           {"[[probe]]", "[[stage]]\ntenants = 1\n[[probe]]", "f:31: stage '3' on line 29 has"},
           {"http://", "https://", "f:32: 'https://192.0.2.10/health' does not start"},
           {"http = \"http://192.0.2.10/health\"", "program = '../../bin/sh'",
            "f:31: '../../bin/sh' is not the name of a file"}}) {
    const std::string text = Replaced(std::string(kPreamble) + kStages, each.from, each.to);
    EXPECT_TRUE(FailsWith(ParseRules(text, "f"), ErrorCode::kInvalid, each.saying)) << each.to;
  }
}

TEST(Rules, ThoseOfACallerAreCheckedLikeThoseOfAFile) {
  const Rules sound = *ParseRules(std::string(kPreamble) + kStages, "f");
  for (const auto spoil : std::vector<void (*)(Rules&)>{
           [](Rules& rules) { rules.mutable_stable(0)->set_api("nowhere"); },
           [](Rules& rules) { rules.mutable_gray(0)->clear_links(); },
           [](Rules& rules) { rules.clear_probing(); },
           [](Rules& rules) { rules.mutable_stages(1)->set_basis_points(20'000); },
           [](Rules& rules) { rules.mutable_stages(0)->mutable_rules(1)->set_prefix_length(99); },
           [](Rules& rules) {
             rules.mutable_stages(0)->add_rules()->set_kind(static_cast<Rule::Kind>(99));
           },
           [](Rules& rules) {
             Rule& rule = *rules.mutable_stages(0)->add_rules();
             rule.set_kind(Rule::SHARD);
             rule.set_tenant(64);
           }}) {
    Rules rules = sound;
    spoil(rules);
    EXPECT_TRUE(FailsWith(CheckRules(rules), ErrorCode::kInvalid));
  }
}

}  // namespace
}  // namespace ark::gray
