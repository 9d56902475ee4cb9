#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/reactor.h"
#include "rdma/library.h"

namespace ark::rdma {

// The connection manager's events, for all the connections and listeners of one reactor.
class Events {
 public:
  struct Event {
    rdma_cm_event_type type;
    int status;
    rdma_cm_id* id;  // For a request it is new, and the handler's to destroy.
    std::string private_data;
  };
  // An id's context.
  class Handler {
   public:
    virtual void OnEvent(const Event& event) = 0;

   protected:
    ~Handler() = default;
  };

  // The error says what the host lacks.
  static Result<std::shared_ptr<Events>> Open(Reactor& reactor);
  Events(Reactor& reactor, Owned<rdma_event_channel> channel);

  Reactor& reactor() const { return reactor_; }
  // It must be destroyed before this.
  Result<Owned<rdma_cm_id>> NewId(Handler& handler);

 private:
  void Dispatch();

  Reactor& reactor_;
  Owned<rdma_event_channel> channel_;
  Watch watch_;
};

}  // namespace ark::rdma
