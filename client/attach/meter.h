#pragma once

#include <cstdint>

#include "base/list.h"
#include "proto/agent/meter.h"

namespace ark {

// Times one volume's requests as their caller feels them, into a page that the agent reads. It
// allocates nothing, and is used on the volume's loop.
class Meter {
 public:
  // Lives for as long as one request does, which has failed unless Finish() says otherwise.
  class Request : public Linked {
   public:
    Request(Meter& meter, IoKind kind, std::uint64_t bytes)
        : meter_(meter), began_(meter.clock_.Now()), bytes_(bytes), kind_(kind) {
      meter_.pending_.push_back(*this);
      ++meter_.pending_count_;
      meter_.PublishPending();
    }
    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;
    ~Request() {
      unlink();
      --meter_.pending_count_;
      meter_.PublishPending();
      meter_.Count(*this);
    }

    Status Finish(Status outcome) {
      succeeded_ = outcome.has_value();
      return outcome;
    }

   private:
    friend class Meter;
    Meter& meter_;
    BootTime began_;
    std::uint64_t bytes_;
    IoKind kind_;
    bool succeeded_ = false;
  };

  explicit Meter(const Clock& clock) : clock_(clock) {}

  // Pending requests move to the new page, so a restarted agent sees one that hangs. Null lets go.
  void WriteTo(MeterMapping page) {
    page_ = std::move(page);
    PublishPending();
  }

 private:
  static void Add(std::atomic<std::uint64_t>& counter, std::uint64_t amount) {
    counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
  }

  void PublishPending() {
    if (!page_) return;
    const BootTime oldest = pending_.empty() ? BootTime() : pending_.front().began_;
    page_->pending.store(pending_count_, std::memory_order_relaxed);
    page_->oldest_since_ns.store(oldest.time_since_epoch().count(), std::memory_order_relaxed);
  }

  void Count(const Request& request) {
    if (!page_) return;
    const Duration latency = clock_.Now() - request.began_;
    auto& counts = page_->finished[static_cast<std::size_t>(request.kind_)];
    Add(counts.requests[LatencyBucketOf(latency)], 1);
    Add(counts.microseconds, static_cast<std::uint64_t>((latency + Duration(500)) / 1us));
    if (request.succeeded_) {
      Add(counts.bytes, request.bytes_);
    } else {
      Add(counts.failures, 1);
    }
  }

  const Clock& clock_;
  MeterMapping page_;
  List<Request> pending_;  // Oldest first.
  std::uint64_t pending_count_ = 0;
};

}  // namespace ark
