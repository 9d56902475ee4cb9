#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "base/mailbox.h"
#include "base/tcp.h"
#include "proto/cluster_map.h"
#include "proto/history/point.h"

namespace ark {

struct FillOrder {
  PointDescriptor point{};
  VolumeId volume{};
  std::uint64_t size = 0;
  std::uint64_t parent_size = 0;
  std::uint64_t bytes_per_second = 0;
};

// The threads that move the data of an agent's fills. Each has its own connections, and a large
// volume is spread over all of them. Used on one loop, whose mailbox outlives it; it outlives its
// tasks.
class FillCrew {
 public:
  using Progress = std::function<void(std::uint64_t done, std::uint64_t total)>;

  FillCrew(Reactor& reactor, Mailbox& mailbox, std::string ark_dir);
  FillCrew(const FillCrew&) = delete;
  FillCrew& operator=(const FillCrew&) = delete;
  ~FillCrew();

  // Comes before the first fill.
  void OfferMap(ClusterMap map);
  // One attempt, after whose success no absent block depends on the point. It may be cancelled.
  // `progress` is called on the caller's loop.
  Task<Status> Fill(const FillOrder& order, const Progress& progress);
  // Ends the threads, which gives their buffers back, until the next fill. None may be running.
  void Dismiss();

 private:
  class Hand;
  class Shift;

  Status Hire();

  Reactor& reactor_;
  Mailbox& mailbox_;
  std::string ark_dir_;
  TcpNetwork network_;
  ClusterMap map_;
  std::uint64_t last_shift_ = 0;
  std::map<std::uint64_t, Shift*> shifts_;
  std::vector<std::unique_ptr<Hand>> hands_;
};

}  // namespace ark
