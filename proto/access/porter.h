#pragma once

#include <functional>
#include <list>
#include <memory>

#include "base/loop.h"
#include "base/network.h"
#include "proto/access/visitor.h"

namespace ark {

// Stands between a listener and its server, and passes on only connections with a good ticket. So
// strangers take none of the server's places: they wait here, and the oldest makes way for the
// next.
class Porter {
 public:
  static constexpr std::size_t kWaitingMax = 256;
  static constexpr Duration kHandshakeLimit = 5s;
  using Admit = std::function<void(std::unique_ptr<Stream>, Visitor)>;

  Porter(Loop& loop, Admit admit);
  Porter(const Porter&) = delete;
  Porter& operator=(const Porter&) = delete;
  ~Porter();

  // In a process without credentials, it is admitted at once.
  void Receive(std::unique_ptr<Stream> accepted);

 private:
  class Arrival;  // NOLINT(cppcoreguidelines-virtual-class-destructor): it is final.

  void NoteRefusal(const Error& why);

  Loop& loop_;
  Admit admit_;
  BootTime next_complaint_;
  Deferred sweep_;
  std::list<Arrival> waiting_;
};

}  // namespace ark
