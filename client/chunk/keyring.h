#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "base/loop.h"
#include "proto/access/ticket.h"

namespace ark {

// The tickets of a client that has no credentials of its own. It renews them long before they
// expire, and soon after a server has refused one; while their source is away, it keeps them.
class Keyring {
 public:
  // No volume asks for the ticket that connections are made with.
  struct Wish {
    VolumeId volume{};
    WriterEpoch writer{};
    std::uint64_t token = 0;  // Of the writer's lease.
  };
  // Gives no ticket if the cluster wants none.
  using Source = std::function<Task<Result<std::optional<Ticket>>>(Wish)>;
  // The ticket is kept while one of these exists.
  using Hold = std::shared_ptr<const void>;

  Keyring(Loop& loop, Source source) : loop_(loop), source_(std::move(source)), refused_(loop) {}

  // Also fetches the ticket for connections, the first time.
  Task<Result<Hold>> Fetch(Wish wish);
  // Null if there is none. Valid until the caller next waits.
  const Ticket* Find(VolumeId volume, WriterEpoch writer) const;
  void NoteRefusal();

 private:
  struct Entry {
    Wish wish;
    std::optional<Ticket> ticket;
  };

  Task<Result<std::shared_ptr<Entry>>> Enter(Wish wish);
  Task<> KeepFresh();

  Loop& loop_;
  Source source_;
  std::map<std::pair<VolumeId, WriterEpoch>, std::weak_ptr<Entry>> entries_;
  std::shared_ptr<Entry> for_connections_;
  bool stale_ = false;
  WaitQueue refused_;
  Task<> renewing_;
};

}  // namespace ark
