#include "cli/command_line.h"

#include <gtest/gtest.h>

#include "cli/local/layout.h"
#include "cli/timeline_view.h"
#include "tests/support/results.h"

namespace ark {
namespace {

using Words = std::vector<std::string>;

class CommandLineTest : public testing::Test {
 protected:
  Result<CommandLine> Parse(Words words) const {
    return ParseCommandLine(commands_, std::move(words));
  }
  Words Value(Words words, const std::string& parameter) const {
    auto line = Parse(std::move(words));
    return line ? line->values[parameter].words : Words{line.error().message()};
  }

 private:
  CommandList commands_{
      {Section::kVolumes, {"ls", "", nullptr}},
      {Section::kVolumes, {"ls", "", nullptr, {}, true}},
      {Section::kVolumes, {"rm", "", nullptr, {Argument("NAME", "")}}},
      {Section::kVolumes, {"exec", "", nullptr, {Program("COMMAND", "")}}},
      {Section::kHistory,
       {"group create", "", nullptr, {Argument("GROUP", ""), Arguments("NAME", "")}}},
      {Section::kHistory,
       {"bisect",
        "",
        nullptr,
        {Argument("NAME", ""), Option("--good", "WHEN", ""), Program("COMMAND", "")}}}};
};

TEST_F(CommandLineTest, GlobalFlagsGoAnywhere) {
  const Words plain{"group", "create", "g", "a", "b"};
  for (std::ptrdiff_t at = 0; at <= std::ssize(plain); ++at) {
    Words words = plain;
    words.insert(words.begin() + at, {"--json", "--yes"});
    EXPECT_EQ(Value(words, "NAME"), (Words{"a", "b"})) << at;
    EXPECT_EQ(Value(words, "--json"), Words{"true"}) << at;
    EXPECT_EQ(Value(words, "--yes"), Words{"true"}) << at;
  }
}

TEST_F(CommandLineTest, AVolumeMayBeNamedLikeACommand) {
  for (const char* name : {"ls", "rm", "help", "list"})
    EXPECT_EQ(Value({"rm", name}, "NAME"), Words{name});
}

TEST_F(CommandLineTest, AProgramKeepsItsOwnArguments) {
  const Words program{"qemu-img", "--help", "--json", "--", "[a,b]", "", "--store-dir"};
  for (Words words : {Words{"exec"}, Words{"--yes", "exec", "--"}, Words{"exec", "--yes"},
                      Words{"bisect", "db", "--good", "-90s", "--"}}) {
    words.insert(words.end(), program.begin(), program.end());
    EXPECT_EQ(Value(words, "COMMAND"), program);
    EXPECT_EQ(Value(words, "--json"), Words{});
  }
}

TEST_F(CommandLineTest, StoreFoldersPickTheCommandThatNeedsNoCluster) {
  EXPECT_FALSE(Parse({"ls"})->command->on_store_dirs);
  EXPECT_TRUE(Parse({"--store-dir", "rm", "ls"})->command->on_store_dirs);
  EXPECT_EQ(Value({"--store-dir", "a", "--store-dir=b", "ls", "--store-dir", "c"}, "--store-dir"),
            (Words{"a", "b", "c"}));
}

TEST_F(CommandLineTest, WrongUsageNamesWhatIsWrong) {
  const std::vector<std::pair<Words, std::string>> cases{
      {{}, "a command is required"},
      {{"frob"}, "'frob'"},
      {{""}, "unknown command"},
      {{"group"}, "group create"},
      {{"group", "frob"}, "'group frob'"},
      {{"rm"}, "NAME is required"},
      {{"rm", "a", "b"}, "not expected: b"},
      {{"ls", "--frob"}, "--frob"},
      {{"exec"}, "COMMAND is required"},
      {{"bisect", "db", "true"}, "put -- before"},
      {{"--store-dir", "a", "rm", "b"}, "running cluster"},
      {{"ls", "--store-dir"}, "--store-dir"},
      {{"rm", "a", "--yes=no"}, "yes"}};
  for (const auto& [words, text] : cases)
    EXPECT_TRUE(FailsWith(Parse(words), ErrorCode::kInvalid, text));
}

TEST(LayoutFormat, MatchesItsGoldenTextAndRefusesOthers) {
  const std::string golden = R"({
  "format": "ark-local-cluster",
  "version": 1,
  "chunk_servers": 4,
  "first_chunk_servers": 3,
  "device_size": 8589934592,
  "chunk_threads": 1,
  "chunk_cpus": "2,3",
  "chunk_poll_ns": 50000,
  "chunk_memory": 1073741824,
  "prefill": false,
  "store_size": 0,
  "store_paths": [
    "store-1",
    "/backup/store-2"
  ],
  "devices": [
    {
      "path": "/dev/nvme1n1",
      "size": 0,
      "threads": 2
    }
  ],
  "retired": [
    "chunk-2"
  ],
  "allowed_uids": [],
  "libvirt": "",
  "metrics_host": "127.0.0.1",
  "metrics_port": 0,
  "node": null
}
)";
  const Layout layout{.chunk_servers = 4,
                      .chunk_cpus = {2, 3},
                      .chunk_poll = 50us,
                      .chunk_memory_bytes = kGiB,
                      .store_paths = {"store-1", "/backup/store-2"},
                      .devices = {{"/dev/nvme1n1", 0, 2}},
                      .retired = {"chunk-2"}};
  EXPECT_EQ(EncodeLayout(layout), golden);
  EXPECT_EQ(DecodeLayout(golden).value_or(Layout()), layout);
  EXPECT_TRUE(FailsWith(DecodeLayout(golden.substr(0, 90)), ErrorCode::kCorrupt));
  EXPECT_TRUE(FailsWith(DecodeLayout(R"({"format": "ark-local-cluster", "version": 2})"),
                        ErrorCode::kUnsupported, "version 2"));
}

TEST(TimelineView, DrawsRangesGapsSnapshotsAndWhereABurstBegan) {
  const auto at = [](int second) { return WallTime(1798203780s + std::chrono::seconds(second)); };
  const Timeline timeline{
      .name = "db",
      .ranges = {{at(0), at(4) - 1ms}, {at(6) - 1ms, at(20)}},
      .gaps = {{at(4), at(6) - 1ms, "the agent died"}},
      .points = {{at(10), "snapshot", "before"}},
      .activity = {{{at(1), at(2)}, 4 * kMiB, kMiB}, {{at(15), at(17)}, 16 * kMiB, 16 * kMiB}}};
  const std::string text = TimelineAsText(timeline, 32, "UTC");
  for (const char* line : {"history  |====xx====S====!====|", "writes   | ▅             ██   |",
                           "entropy  | ▃             ██   |", "peak 8 MiB/s", "the agent died"}) {
    EXPECT_NE(text.find(line), std::string::npos) << line << " is not in\n" << text;
  }
}

TEST(TimelineView, RangesInJsonLieInsideTheTrueOnes) {
  const Timeline timeline{
      .ranges = {{WallTime(1798203780s + Duration(1)), WallTime(1798203790s - Duration(1))}}};
  const Json range = TimelineAsJson(timeline)["ranges"].Elements().at(0);
  EXPECT_EQ(range["from"].Dump(), "1798203780.000001");
  EXPECT_EQ(range["to"].Dump(), "1798203789.999999");
}

}  // namespace
}  // namespace ark
