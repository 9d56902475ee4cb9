#pragma once

// Keeps one switch's tables equal to a SwitchTables, over P4Runtime.
//
// Invariant: after every single update, in whatever order the switch applies a batch, a packet that
// both the old and the new tables forward is forwarded. So the process may die at any moment. It
// keeps nothing on disk: a successor reads the switch and goes on.
//
// Of several Reconcilers for one switch, the first is primary until its connection ends, and then
// another takes over. Calls block, and are for one thread at a time.

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/clock.h"
#include "base/result.h"
#include "switch-ctl/runtime/tables.h"

namespace ark {

struct SwitchOptions {
  std::string address;  // HOST:PORT or unix:PATH.
  std::uint64_t device_id = 1;

  // PEM files, read at each connection. The authority turns TLS on; without it, the address must be
  // of this host, unless `plaintext` is set.
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;
  std::string server_name;  // In the switch's certificate, if not the address's host.
  bool plaintext = false;

  // The compiler's two outputs, which are loaded into a switch that has no program. Without them,
  // someone else must load it. Ids and sizes always come from the P4Info that the switch reports.
  std::string p4info_file;
  std::string device_config_file;
  // Also loads them over another program. That empties the tables, and so interrupts traffic.
  bool replace_program = false;

  std::size_t batch_updates = 1000;  // From 1 to 10,000.
  Duration call_limit = std::chrono::seconds(30);

  // Called on another thread, or within a call, when primary() has changed or the connection has
  // ended: time to call Reconcile(). It must not call the Reconciler.
  std::function<void()> on_change;
};

struct ReconcileReport {
  std::uint64_t inserted = 0;
  std::uint64_t modified = 0;
  std::uint64_t deleted = 0;
  std::uint64_t writes = 0;   // Calls that carried those updates.
  std::uint64_t drifted = 0;  // Entries that were not as this Reconciler had left them.
  bool loaded_program = false;
  bool other_program = false;  // The switch runs a compatible program that is not the options'.
  std::uint64_t updates() const { return inserted + modified + deleted; }
};

struct SwitchCounters {
  struct Count {
    std::uint64_t packets = 0;
    std::uint64_t bytes = 0;
  };
  std::map<std::uint32_t, Count> vips;
  std::map<NextHopId, Count> next_hops;
};

class Reconciler {
 public:
  // Checks the options and reads the program's files. It does not connect yet.
  static Result<std::unique_ptr<Reconciler>> Create(SwitchOptions options);
  virtual ~Reconciler() = default;

  // Connects and arbitrates if need be, and sends the difference from what the switch is known to
  // hold. The switch is read first with `audit`, and after any break, failure or change of primary.
  //   kBusy: another client is primary.
  //   kNoSpace, kInvalid: `desired` was refused, and no entry was changed.
  //   Others: call again. Whatever part was written keeps the invariant.
  virtual Result<ReconcileReport> Reconcile(const SwitchTables& desired, bool audit) = 0;
  // Whether the switch has a program and holds exactly `desired`. Works for a backup too.
  virtual Result<bool> Holds(const SwitchTables& desired) = 0;
  // Works for a backup too.
  virtual Result<SwitchCounters> ReadCounters() = 0;
  // The same, with `limit` for each call. It neither bids for the switch nor, by running out of
  // time, gives it up.
  virtual Result<SwitchCounters> Look(Duration limit) = 0;
  // Displaces the primary: for one that is known to hang with its connection open.
  virtual Status TakeOver() = 0;

  virtual bool primary() const = 0;
  // As the switch last reported them; kProgramTableSizes until then.
  virtual TableSizes sizes() const = 0;
};

}  // namespace ark
