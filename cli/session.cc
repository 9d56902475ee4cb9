#include "cli/session.h"

#include <fmt/core.h>

#include "base/text/quantities.h"
#include "cli/terminal.h"

namespace ark {
namespace {

// A signal may go to another thread, and so not wake the loop.
constexpr Duration kInterruptCheckInterval = 50ms;

}  // namespace

Status RunUntil(Reactor& reactor, const std::function<bool()>& done,
                std::optional<Duration> limit) {
  const BootTime began = reactor.Now();
  Timer wake(reactor, [] {});
  for (reactor.RunReady(); !done(); reactor.Poll(/*wait=*/true)) {
    if (Interrupted()) return Error(ErrorCode::kUnavailable, "interrupted");
    if (limit && reactor.Now() - began > *limit) {
      return Error(ErrorCode::kTimedOut,
                   fmt::format("no answer within {}; see 'ark status'", FormatDuration(*limit)));
    }
    if (!wake.running()) wake.Start(kInterruptCheckInterval);
  }
  return {};
}

Result<v1::VolumeAndMap> FindVolume(ManagerClient& manager, const std::string& name) {
  v1::GetVolumeRequest request;
  request.set_name(name);
  return manager.Call(manager_rpc::kGetVolume, request);
}

Result<std::unique_ptr<Session>> Session::Start(const std::string& ark_dir) {
  ARK_ASSIGN(auto reactor, EpollReactor::Create());
  return std::unique_ptr<Session>(new Session(ark_dir, std::move(reactor)));
}

Result<std::unique_ptr<Volume>> Session::OpenForReading(const PointName& point) {
  return RunTask(*reactor_,
                 client_->Open(FormatPoint(point), {.bulk = true, .stall_limit = kStallLimit}));
}

Status Session::Change(const std::string& name, const std::function<Status(Volume&)>& change) {
  const OpenOptions options{.activate = true, .bulk = true, .stall_limit = kStallLimit};
  ARK_ASSIGN(const std::unique_ptr<Volume> volume,
             RunTask(*reactor_, client_->Open(name, options)));
  const Status changed = change(*volume);
  // If this is cut short, the history has a gap that heals.
  const Status released = RunTask(*reactor_, volume->Deactivate(), kStallLimit);
  return changed ? released : changed;
}

}  // namespace ark
