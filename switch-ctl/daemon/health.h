#pragma once

// Checks the backends of one service, all at once, so that those which fail or return together
// change the buckets together. Used only on its reactor's thread.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/reactor.h"
#include "switch-ctl/rules/gray.pb.h"

namespace ark::gray {

class Health {
 public:
  // `changed` is called from the loop, and must not call or destroy this.
  Health(Reactor& reactor, std::function<void()> changed)
      : reactor_(reactor), changed_(std::move(changed)) {}

  // Backends that the last rules had keep their verdicts.
  void Follow(const std::shared_ptr<const Rules>& rules);
  // Takes back every "down": the checks pass through the switch, which has only now got its routes.
  void Forgive();

  // Whether every backend has a verdict.
  bool settled() const;
  void Describe(ServiceReport& report) const;

 private:
  struct Target {
    std::string address{};
    std::optional<bool> up{};
    std::uint32_t contrary = 0;  // Results in a row that were not as `up` says.
  };

  Task<> Run();
  bool Take(const std::string& name, Target& target, bool passed, const std::string& cause) const;

  Reactor& reactor_;
  const std::function<void()> changed_;
  std::shared_ptr<const Rules> rules_;
  std::map<std::string, Target> targets_;
  Task<> task_;
};

}  // namespace ark::gray
