#pragma once

#include <list>
#include <memory>
#include <string>

#include "ark-store/store.h"
#include "base/loop.h"
#include "base/network.h"
#include "proto/access/porter.h"
#include "proto/admission.h"

namespace ark {

// Serves a store's points over the data-path protocol, on the loop's thread.
class PointServer {
 public:
  PointServer(Loop& loop, Store& store);
  PointServer(const PointServer&) = delete;
  PointServer& operator=(const PointServer&) = delete;
  ~PointServer();

  // Returns the address, with the port that was chosen if 0 was asked for.
  Result<std::string> Listen(Network& network, const std::string& address);

 private:
  class Connection;  // NOLINT(cppcoreguidelines-virtual-class-destructor): it is final.
  struct OpenPoint;

  Loop& loop_;
  Store& store_;
  Deferred sweep_;
  Admission admission_;
  List<Linked> cached_;  // The open points that may have a cache, least recently read first.
  std::list<Connection> connections_;
  Porter porter_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace ark
