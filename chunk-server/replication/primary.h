#pragma once

#include <map>
#include <memory>

#include "chunk-server/replication/term.h"
#include "chunk-server/replication/upkeep.h"

namespace ark {

// The groups that this server leads. Each runs one term after another until its epoch is over.
class Primary {
 public:
  explicit Primary(Context& context) : context_(context) {}

  // After any change of the cluster's state or the device's health.
  void Reconsider();
  // Null unless the group is serving.
  std::shared_ptr<Term> ServingTerm(GroupKey key) const;
  // Every group that this server leads in the pool; null where it is not serving.
  std::vector<std::shared_ptr<Term>> TermsIn(PoolId pool) const;
  // Whether the group has served at all in its current epoch.
  bool HasServed(GroupKey key) const;
  void Report(ServerReport& report);

 private:
  // A group for the length of one epoch.
  struct Reign {
    GroupKey key;
    GroupEpoch epoch;
    HashRange hashes;
    bool over = false;
    bool served = false;
    std::shared_ptr<Term> term{};
    // Once reported, the manager may count them in sync at any moment.
    std::vector<ServerId> caught_up{};
    ScrubProgress scrubbing{};
    ScrubProgress scrubbed{};
    std::uint64_t stored_bytes = 0;
    std::uint64_t mean_shard_bytes = 0;
  };

  Task<> Lead(std::shared_ptr<Reign> reign);
  Task<> Admit(std::shared_ptr<Reign> reign, std::shared_ptr<Term> term, Term::Member& joiner);
  Task<> ScrubWhenAsked(std::shared_ptr<Reign> reign, std::shared_ptr<Term> term);
  Task<> Announce(std::shared_ptr<Term> term, Term::Member& member);
  void Measure(Reign& reign) const;

  Context& context_;
  std::map<GroupKey, std::shared_ptr<Reign>> reigns_;
  GroupKey last_measured_;
  TaskScope tasks_;
};

}  // namespace ark
