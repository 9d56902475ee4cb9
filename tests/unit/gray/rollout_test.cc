#include <fmt/core.h>

#include <algorithm>
#include <random>
#include <set>
#include <tuple>

#include "switch-ctl/rollout/compile.h"
#include "switch-ctl/rollout/judge.h"
#include "switch-ctl/rollout/steps.h"
#include "switch-ctl/rollout/store.h"
#include "switch-ctl/rules/rules_file.h"
#include "tests/sim/fake_clock.h"
#include "tests/sim/fake_etcd.h"
#include "tests/support/results.h"

namespace ark::gray {
namespace {

using Kind = Finding::Kind;
using Action = Judge::Action;

constexpr std::uint32_t kVip = 0xc000020a;

// Backend N is called "bN", and is on port N.
std::string File(const std::vector<int>& stable, const std::vector<int>& gray,
                 const std::string& rest) {
  std::string text = "service = 'gw'\nswitch = 'tor1'\nvip = '192.0.2.10'\nhealth.port = 80\n";
  for (const auto* pool : {&stable, &gray}) {
    for (const int n : *pool) {
      text += fmt::format(
          "[[{0}]]\nname = 'b{1}'\naddress = '10.0.1.{1}'\nmac = '02:00:00:00:01:{1:02x}'\n"
          "switch-port = {1}\n",
          pool == &stable ? "stable" : "gray", n);
    }
  }
  return text + rest;
}

std::string Drain(const std::string& into, const std::string& first_stage) {
  return File({1}, {},
              fmt::format("[[gray]]\nswitch = '{}'\nmac = '02:00:00:00:00:02'\nswitch-port = 47\n"
                          "[[stage]]\n{}",
                          into, first_stage));
}

std::string Hex(const std::string& bytes) {
  std::string hex;
  for (const char byte : bytes) hex += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return hex;
}

class Rollouts : public testing::Test {
 protected:
  Rollouts() {
    sidecar_.set_sidecar("a");
    sidecar_.set_switch_name("tor1");
    sidecar_.set_primary(true);
    SetDown({});
  }

  void SetDown(const std::set<int>& down) {
    sidecar_.clear_services();
    ServiceReport& report = *sidecar_.add_services();
    report.set_service("gw");
    for (int n = 1; n < 20; ++n) {
      *(down.contains(n) ? report.add_down() : report.add_up()) = fmt::format("b{}", n);
    }
  }

  void Reload() {
    Result<View> view = clock_.BlockOn(loop_, store_.Read(nullptr));
    ASSERT_OK(view);
    view->sidecars = {sidecar_};
    for (const char* name : {"tor2", "tor3"}) {
      Report& other = view->sidecars.emplace_back();
      other.set_sidecar(name);
      other.set_switch_name(name);
    }
    view_ = std::make_shared<const View>(std::move(*view));
  }

  Task<Status> StartApplying(const std::string& text, bool restart = false) {
    Reload();
    ARK_CO_ASSIGN(Rules parsed, ParseRules(text, "f"));
    const auto rules = std::make_shared<const Rules>(std::move(parsed));
    ARK_CO_ASSIGN(const Change change, MakePlan(*view_, rules, restart, "me", WallTime(1s)));
    co_return co_await store_.Install(view_, rules, change);
  }

  void ReportInPlace() {
    sidecar_.set_ready(true);
    sidecar_.mutable_services(0)->set_generation(service().rollout.generation());
    sidecar_.mutable_services(0)->set_gray_in_use(service().stages_in_force() > 0);
  }

  Status Try(const std::string& text, bool restart = false) {
    return clock_.BlockOn(loop_, StartApplying(text, restart));
  }

  void Apply(const std::string& text, bool restart = false) {
    ASSERT_OK(Try(text, restart));
    Reload();
  }

  void Take(const Result<Rollout>& next) {
    ASSERT_OK(next);
    ASSERT_OK(clock_.BlockOn(loop_, store_.Update(service(), *next)));
    Reload();
  }
  void Widen() { Take(Promote(service(), /*force=*/true, "me", {})); }

  const Service& service() const { return view_->services.at("gw"); }

  // The backend of each of the same 10,000 flows.
  static std::vector<int> Ports(const SwitchTables& tables) {
    EXPECT_OK(CheckTables(tables));
    std::mt19937 random(1);
    std::vector<int> ports;
    for (int i = 0; i < 10'000; ++i) {
      PacketFlow flow{.destination = 0x0a000001, .destination_port = 80};
      flow.tenant = random() % 1000;
      flow.source = 0x0a000000 | (random() & 255);
      flow.source_port = static_cast<std::uint16_t>(random());
      ports.push_back(tables.next_hops.at(Steer(tables, kVip, flow, true)->next_hop).port);
    }
    return ports;
  }
  std::vector<int> Ports() const { return Ports(Compile(*view_, sidecar_)); }

  std::vector<Action> Weigh(Judge& judge, const std::vector<Kind>& rounds) {
    std::vector<Action> actions;
    for (const Kind kind : rounds) {
      clock_.Advance(2s);
      actions.push_back(judge.Weigh(service(), {kind}, clock_.Now()));
    }
    return actions;
  }

  FakeClock clock_;
  Loop loop_{clock_};
  FakeEtcd etcd_{clock_, 1};
  FakeEtcdClient client_{loop_, etcd_};
  Store store_{client_};
  Report sidecar_;
  std::shared_ptr<const View> view_;
};

TEST_F(Rollouts, ABackendThatFailsOrJoinsMovesOnlyItsOwnFlows) {
  Apply(File({1, 2, 3, 4, 5}, {}, ""));
  const std::vector<int> before = Ports();
  for (int n = 1; n <= 5; ++n) EXPECT_NEAR(std::ranges::count(before, n), 2000, 700) << n;
  SetDown({3});
  const std::vector<int> without = Ports();
  SetDown({});
  Apply(File({6, 5, 4, 3, 2, 1}, {}, ""));
  const std::vector<int> grown = Ports();
  EXPECT_GT(std::ranges::count(grown, 6), 1000);
  for (std::size_t flow = 0; flow < before.size(); ++flow) {
    ASSERT_EQ(without[flow] != before[flow], before[flow] == 3);
    ASSERT_TRUE(grown[flow] == before[flow] || grown[flow] == 6);
  }
  SetDown({1, 2, 3, 4, 5, 6});
  EXPECT_EQ(Ports(), grown) << "when every check fails, the checks are more likely to be wrong";
}

TEST_F(Rollouts, WideningMovesNoFlowBackAndRollingBackRestoresEach) {
  Apply(File({1, 2}, {9}, ""));
  const std::vector<int> stable = Ports();
  Apply(File({1, 2}, {9},
             "[[stage]]\npercent = 10\n[[stage]]\ntenants = '1-50'\n[[stage]]\npercent = 50\n"
             "[[stage]]\nshards = '0-31'\n[[stage]]\neveryone = true\n"));
  std::vector<int> before = Ports();
  EXPECT_NEAR(std::ranges::count(before, 9), 1000, 200);
  for (int stage = 1; stage < 5; ++stage) {
    Widen();
    const std::vector<int> after = Ports();
    EXPECT_GT(std::ranges::count(after, 9), std::ranges::count(before, 9));
    for (std::size_t flow = 0; flow < after.size(); ++flow) {
      ASSERT_TRUE(after[flow] == before[flow] || after[flow] == 9);
    }
    before = after;
  }
  EXPECT_EQ(std::ranges::count(before, 9), 10'000);
  SetDown({9});
  EXPECT_EQ(Ports(), stable);
  SetDown({});
  Take(RollBack(service(), "no", {}));
  EXPECT_EQ(Ports(), stable);
}

// The reconciler writes hops and buckets first, while the old rules still stand.
TEST_F(Rollouts, TheNextVersionNeverGetsWhatTheLastOnesRulesSelect) {
  Apply(File({1}, {2}, "[[stage]]\neveryone = true"));
  Widen();
  const SwitchTables old = Compile(*view_, sidecar_);
  Apply(File({2}, {3}, "[[stage]]\ntenants = 5000"));
  SwitchTables halfway = Compile(*view_, sidecar_);
  halfway.next_hops.insert(old.next_hops.begin(), old.next_hops.end());
  halfway.groups.insert(old.groups.begin(), old.groups.end());
  halfway.services = old.services;
  EXPECT_EQ(Ports(halfway), std::vector(10'000, 2));
}

TEST_F(Rollouts, AnEditedFileKeepsThePlaceAndANewVersionBeginsAnew) {
  const std::string stages =
      "[[stage]]\nname = 'a'\ntenants = 1\n[[stage]]\nname = 'b'\npercent = 5\n";
  Apply(File({1}, {2}, stages));
  Widen();
  Take(Pass(service(), {}));
  EXPECT_TRUE(FailsWith(Promote(service(), false, "me", {}), ErrorCode::kInvalid, "is its last"));
  Apply(File({1}, {2, 3}, "[[stage]]\nname = 'first'\ntenants = 2\n" + stages));
  EXPECT_EQ(service().stage().name(), "b");
  EXPECT_EQ(service().rollout.phase(), Rollout::PROBING);
  Take(RollBack(service(), "no", {}));
  Apply(File({1}, {2}, stages));
  EXPECT_EQ(service().stages_in_force(), 0);
  Apply(File({1}, {2}, stages), /*restart=*/true);
  EXPECT_EQ(service().stages_in_force(), 1);
  Widen();
  Apply("version = '2'\n" + File({1}, {2}, stages));
  EXPECT_EQ(service().stages_in_force(), 1);
}

TEST_F(Rollouts, AStagePassesIsHeldAndThenWidens) {
  Apply(File({1}, {2}, "[[stage]]\ntenants = 1\nhold = '5s'\n[[stage]]\ntenants = 2"));
  Judge judge;
  const auto first = Weigh(judge, {Kind::kGood, Kind::kGood, Kind::kImpaired, Kind::kGood,
                                   Kind::kBad, Kind::kGood, Kind::kGood, Kind::kGood});
  EXPECT_EQ(std::ranges::count(first, Action::kWait), 7);
  EXPECT_EQ(first.back(), Action::kPass);
  Take(Pass(service(), {}));
  EXPECT_EQ(Weigh(judge, std::vector(3, Kind::kGood)),
            (std::vector{Action::kWait, Action::kWait, Action::kWiden}));
  Widen();
  Take(Pass(service(), {}));
  Judge next;
  EXPECT_EQ(Weigh(next, std::vector(500, Kind::kGood)), std::vector(500, Action::kWait));
}

TEST_F(Rollouts, FailingNowAndThenOrNeverBeingInPlaceRollsBack) {
  Apply(File({1}, {2}, "[[stage]]\ntenants = 1"));
  Take(Pass(service(), {}));
  const auto rounds_survived = [this](std::size_t period, Kind fault) {
    Judge judge;
    std::vector rounds(200, Kind::kGood);
    for (std::size_t round = 0; round < rounds.size(); round += period) rounds[round] = fault;
    const auto actions = Weigh(judge, rounds);
    return std::ranges::find(actions, Action::kRollBack) - actions.begin();
  };
  EXPECT_EQ(rounds_survived(1, Kind::kBad), 2);
  EXPECT_EQ(rounds_survived(4, Kind::kBad), 8);
  EXPECT_EQ(rounds_survived(20, Kind::kBad), 200);
  EXPECT_EQ(rounds_survived(1, Kind::kUnknown), 60);
}

TEST_F(Rollouts, PatienceRunsFromTheFirstRoundThatCannotBeJudged) {
  Apply(File({1}, {2}, "[[stage]]\ntenants = 1"));
  Judge judge;
  for (const Kind kind : {Kind::kUnknown, Kind::kGood, Kind::kUnknown}) {
    clock_.Advance(3600s);
    EXPECT_EQ(judge.Weigh(service(), {kind}, clock_.Now()), Action::kWait);
  }
  clock_.Advance(120s);
  EXPECT_EQ(judge.Weigh(service(), {Kind::kUnknown}, clock_.Now()), Action::kRollBack);

  sidecar_.set_primary(false);
  Reload();
  ASSERT_NE(view_->ConductorOf(service()), nullptr) << "a dead switch has no primary";
  EXPECT_EQ(Inspect(*view_, service(), sidecar_).kind, Kind::kUnknown);
}

TEST_F(Rollouts, AStageThatHasPassedIsNotPromotedWhileItFalters) {
  Apply(File({1}, {2, 3}, "[[stage]]\neveryone = true"));
  Take(Pass(service(), {}));
  Judge judge;
  const auto promote = [&](const std::set<int>& down, bool force) {
    SetDown(down);
    ReportInPlace();
    sidecar_.mutable_services(0)->set_note(judge.Doubt(service()));
    Reload();
    return PromoteIfSound(*view_, service(), force, "me", {});
  };
  EXPECT_TRUE(FailsWith(promote({}, false), ErrorCode::kBusy, "probed again"));
  Weigh(judge, std::vector(3, Kind::kGood));
  EXPECT_OK(promote({}, false));
  EXPECT_TRUE(FailsWith(promote({3}, false), ErrorCode::kBusy, "'b3' is not up"));
  judge.Weigh(service(), {Kind::kBad, "it hurts"}, clock_.Now());
  EXPECT_TRUE(FailsWith(promote({}, false), ErrorCode::kBusy, "it hurts"));
  EXPECT_OK(promote({3}, true));
  Weigh(judge, std::vector(2, Kind::kGood));
  EXPECT_TRUE(FailsWith(promote({}, false), ErrorCode::kBusy, "probed again"));
  Weigh(judge, {Kind::kGood});
  EXPECT_OK(promote({}, false));
}

TEST_F(Rollouts, AnEditThatShiftsTheStagesNeedsARestart) {
  const auto file = [](const std::string& stages) {
    return "stage = [" + stages + "]\n" + File({1}, {2}, "");
  };
  const std::string numbered = "{tenants = 1}, {tenants = 2}, {percent = 5}, {everyone = true}";
  const std::string named = "{tenants = 1}, {name = 'b', tenants = 2}, {percent = 5}";
  for (const auto& [before, after, fits] : std::vector<std::tuple<std::string, std::string, bool>>{
           {numbered, "{tenants = [1, 2]}, {everyone = true}", false},
           {numbered, "{tenants = 1}, {tenants = 2, percent = 5}, {everyone = true}", false},
           {numbered, "{tenants = 9}, {tenants = 1}, {tenants = 2}, {everyone = true}", false},
           {numbered, "{shards = 1}, {percent = 90}", false},
           {numbered, "{tenants = 1}, {tenants = [2, 3]}, {everyone = true}", true},
           {numbered, "{tenants = 1}, {tenants = 3}, {percent = 6}, {everyone = true}", true},
           {named, "{tenants = 1}, {percent = 5}, {name = 'b', tenants = 2}", false},
           {named, "{name = 'b', tenants = [1, 2]}, {percent = 5}", true}}) {
    SCOPED_TRACE(after);
    Apply(file(before), /*restart=*/true);
    Widen();
    const Status applied = Try(file(after));
    EXPECT_TRUE(fits ? applied.has_value()
                     : static_cast<bool>(FailsWith(applied, ErrorCode::kInvalid, "--restart")));
  }
}

TEST_F(Rollouts, StagesThatNothingCouldFailAreRefused) {
  std::string unchecked = File({1}, {2}, "check = '10.0.1.2:80'\n");
  unchecked.erase(unchecked.find("health.port"), std::string("health.port = 80").size());
  unchecked += "[[gray]]\naddress = '10.0.1.3'\nmac = '02:00:00:00:01:03'\nswitch-port = 3\n";
  EXPECT_OK(Try(unchecked));
  unchecked += "[[stage]]\ntenants = 7\n";
  EXPECT_TRUE(FailsWith(Try(unchecked), ErrorCode::kInvalid, "try gray backend '10.0.1.3'"));
  EXPECT_TRUE(FailsWith(Try(unchecked + "[[probe]]\ntcp = '192.0.2.10:80'"), ErrorCode::kInvalid,
                        "that reaches it"));
  EXPECT_OK(Try(unchecked + "[[probe]]\ntcp = '10.0.1.3:80'"));

  for (const char* rest : {"tenants = 0", "tenants = 0\n[[probe]]\ntcp = '10.0.1.1:80'",
                           "tenants = 7\n[[probe]]\ntcp = '192.0.2.10:80'"}) {
    EXPECT_TRUE(FailsWith(Try(Drain("tor2", rest)), ErrorCode::kInvalid, "through switch 'tor2'"));
  }
  EXPECT_OK(Try(Drain("tor2", "tenants = 0\n[[probe]]\ntcp = '192.0.2.10:80'")));
}

TEST_F(Rollouts, AGraySwitchStaysUntilNothingIsSentToIt) {
  const std::string rest = "everyone = true\n[[probe]]\nprogram = 'ping'";
  const std::string without = File({1}, {}, "");
  std::string moved = without;
  moved.replace(moved.find("tor1"), 4, "tor2");
  const auto refused = [this](const std::string& text, const char* why) {
    return FailsWith(Try(text, /*restart=*/true), ErrorCode::kInvalid, why);
  };
  Apply(Drain("tor2", rest));
  for (const std::string& text : {without, moved, Drain("tor3", rest)}) {
    EXPECT_TRUE(refused(text, "rollback"));
  }
  ReportInPlace();
  Take(RollBack(service(), "no", {}));
  EXPECT_TRUE(refused(without, "'tor1' is being programmed"));
  ReportInPlace();
  Apply(without);

  Apply(Drain("tor2", rest));
  Widen();
  EXPECT_TRUE(refused(without, "rollback"));
  sidecar_.mutable_services(0)->set_announced(true);
  EXPECT_TRUE(refused(moved, "announces the VIPs while 'tor2' does not"));
  sidecar_.mutable_services(0)->set_announced(false);
  Apply(moved);
}

TEST_F(Rollouts, ASidecarThatHasLostBothEtcdAndItsSwitchJudgesNothing) {
  Apply(File({1}, {2}, "[[stage]]\ntenants = 1"));
  EXPECT_TRUE(Conducts(*view_, /*fresh=*/false, service(), sidecar_));
  sidecar_.set_primary(false);
  Reload();
  EXPECT_TRUE(Conducts(*view_, /*fresh=*/true, service(), sidecar_));
  EXPECT_FALSE(Conducts(*view_, /*fresh=*/false, service(), sidecar_));
}

TEST_F(Rollouts, AWriterThatDiesAtAnyStepLeavesWholeRulesAndNoLitter) {
  const std::string small = File({1}, {2}, "[[stage]]\ntenants = 1");
  const std::string large = File({1}, {2}, "[[stage]]\ntenants = '100000-150000'");
  int littered = 0;
  for (int steps = 0, done = 0; done == 0; ++steps) {
    Apply(small);
    ASSERT_EQ(etcd_.List("/ark/gray/rules/").size(), 1);
    {
      const Task<Status> writer = StartApplying(large);
      for (int step = 0; step < steps && writer.running(); ++step) clock_.Step(loop_);
      done = writer.running() ? 0 : 1;
    }
    Reload();
    const int rules = service().stage().rules_size();
    ASSERT_TRUE(rules == 50'001 || (rules == 1 && done == 0)) << steps;
    littered += rules == 1 && etcd_.List("/ark/gray/rules/").size() > 1 ? 1 : 0;
  }
  EXPECT_GT(littered, 1);
}

TEST_F(Rollouts, AnApplyDoesNotUndoARollbackThatOvertookIt) {
  Apply(File({1}, {2}, "[[stage]]\ntenants = 1"));
  Task<Status> writer = StartApplying(File({1}, {2}, "[[stage]]\ntenants = [1, 2]"));
  const std::string record = EncodeRecord(RollBack(service(), "no", {})->SerializeAsString());
  ASSERT_OK(etcd_.Commit({.writes = {{"/ark/gray/live/rollouts/gw", record}}}));
  EXPECT_TRUE(FailsWith(clock_.BlockOn(loop_, std::move(writer)), ErrorCode::kStale));
  Reload();
  EXPECT_EQ(service().rollout.phase(), Rollout::ROLLED_BACK);
}

TEST_F(Rollouts, GoldenBytes) {
  Apply(File({1}, {2}, "[[stage]]\ntenants = 7\nhold = 1\n[[probe]]\ntcp = '192.0.2.10:80'"));
  ASSERT_OK(clock_.BlockOn(loop_, store_.Publish(Report(view_->sidecars[0]), 0)));
  std::string dump;
  for (const auto& entry : etcd_.List("/ark/gray/")) {
    dump +=
        entry.key + " " + Hex(entry.value.substr(0, entry.key.ends_with("/a") ? 28 : 999)) + "\n";
  }
  EXPECT_EQ(dump,
            "/ark/gray/live/head 41524b4701000000080118818002\n"
            "/ark/gray/live/rollouts/gw 41524b47010000000a0267771204080110011801288080043a34088094e"
            "bdc03122c6170706c696564206279206d653a206120726f6c6c6f757420626567696e73206174207374616"
            "765202731274001480152080a0262311080800252080a02623210818002\n"
            "/ark/gray/live/sidecars/a 41524b47010000000a01611a04746f72312001425a0a0267772a0262\n"
            "/ark/gray/rules/1/00 41524b47010000000a016610011a0267772a04746f723132070803150a0200c03"
            "a080801100118012001420d782d61726b2d6163636f756e744a230805120262311d0101000a20818280808"
            "0402a0210013a0b31302e302e312e313a38305223080a120262321d0201000a208282808080402a0210023"
            "a0b31302e302e312e323a3830620e080f1201311a040810180730e8076a110812120d3139322e302e322e3"
            "1303a3830720c080410e80718e807200228037a0a10d00f188827200328038001c0a907\n");
  EXPECT_TRUE(FailsWith(DecodeRecord(std::string("ARKG\2\0\0\0", 8)), ErrorCode::kUnsupported));
  EXPECT_TRUE(FailsWith(DecodeRecord("ARKG\1"), ErrorCode::kCorrupt));

  // Sidecars of different releases must fill the buckets alike.
  std::string owners;
  Apply(File({1, 2, 3, 4}, {}, ""));
  const std::vector<const Backend*> pool = PoolsOf(*view_, service(), sidecar_).stable;
  for (std::uint32_t bucket = 0; bucket < 32; ++bucket) owners += OwnerOf(bucket, pool).name()[1];
  EXPECT_EQ(owners, "14212314112143233142444122233133");
}

}  // namespace
}  // namespace ark::gray
