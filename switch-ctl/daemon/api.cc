#include "switch-ctl/daemon/api.h"

#include <fmt/core.h>

#include <future>

#include "base/text/quantities.h"
#include "switch-ctl/rollout/explain.h"
#include "switch-ctl/rollout/judge.h"
#include "switch-ctl/rollout/steps.h"
#include "switch-ctl/rules/methods.h"

namespace ark::gray {
namespace {

// Of a command that keeps losing its compare-and-swap.
constexpr int kAttemptsMax = 5;

template <typename T>
Task<> Fulfil(Task<T> task, std::shared_ptr<std::promise<T>> promise) {
  promise->set_value(co_await task);
}

std::string Who(const RpcCall& call) {
  return call.caller().serial == 0 ? "an operator" : Quote(call.caller().name);
}

}  // namespace

template <typename T>
T Api::OnLoop(std::function<Task<T>()> start) {
  const auto promise = std::make_shared<std::promise<T>>();
  std::future<T> future = promise->get_future();
  mailbox_.Post([this, start, promise] { tasks_.Spawn(Fulfil(start(), promise)); });
  return future.get();
}

Result<std::shared_ptr<const View>> Api::Current() {
  return OnLoop<Result<std::shared_ptr<const View>>>([this] { return sidecar_.Current(); });
}

// Planning large rules takes seconds, for which the loop could renew no lease. So it happens here.
Result<Plan> Api::Apply(const ApplyRequest& request, bool dry_run, const std::string& by) {
  const auto rules = std::make_shared<const Rules>(request.rules());
  for (int attempt = 1;; ++attempt) {
    ARK_ASSIGN(const auto view, Current());
    ARK_ASSIGN(const Change change,
               MakePlan(*view, rules, request.restart(), by, SystemClock().WallNow()));
    if (dry_run || !change.plan.changes()) return change.plan;
    const Status stored = OnLoop<Status>([&] { return sidecar_.Install(view, rules, change); });
    if (stored) return change.plan;
    if (!stored.Is(ErrorCode::kStale) || attempt == kAttemptsMax) return stored.error();
  }
}

Result<Rollout> Api::Move(const ChangeRequest& request, const Step& step) {
  for (int attempt = 1;; ++attempt) {
    ARK_ASSIGN(const auto view, Current());
    ARK_ASSIGN(const Service* service, view->Find(request.service()));
    if (request.generation() != 0 && request.generation() != service->rollout.generation()) {
      return Error(ErrorCode::kStale,
                   fmt::format("the rollout of {} has just moved on; see 'ark gray status'",
                               Quote(service->name())));
    }
    ARK_ASSIGN(Rollout next, step(*view, *service));
    const Status stored = OnLoop<Status>([&] { return sidecar_.Update(*service, next); });
    if (stored) return next;
    if (!stored.Is(ErrorCode::kStale) || attempt == kAttemptsMax) return stored.error();
  }
}

void Api::Leave() {
  (void)OnLoop<Status>([this] { return sidecar_.Leave(); });
}

Api::Api(Mailbox& mailbox, Sidecar& sidecar, RpcServer& server)
    : mailbox_(mailbox), sidecar_(sidecar) {
  const auto add = [&server]<typename Request, typename Response>(
                       rpc::Method<Request, Response> method, Role callers, auto handler) {
    server.AddUnary<Request>(method.path, callers, handler);
  };
  add(rpc::kGetOverview, Role::kAnyMember,
      [this](const ChangeRequest& request) -> Result<Overview> {
        ARK_ASSIGN(const auto view, Current());
        return Survey(*view, request.service());
      });
  add(rpc::kExplain, Role::kAnyMember, [this](const Question& question) -> Result<Answer> {
    ARK_ASSIGN(const auto view, Current());
    return Explain(*view, question);
  });
  add(rpc::kPlan, Role::kAdministrator | Role::kReadOnly,
      [this](const ApplyRequest& request, RpcCall& call) {
        return Apply(request, /*dry_run=*/true, Who(call));
      });
  add(rpc::kApply, Role::kAdministrator, [this](const ApplyRequest& request, RpcCall& call) {
    call.Audit(fmt::format("apply {} to service {}{}", Quote(request.rules().file()),
                           Quote(request.rules().service()), request.restart() ? ", anew" : ""));
    return Apply(request, /*dry_run=*/false, Who(call));
  });
  add(rpc::kPromote, Role::kAdministrator, [this](const ChangeRequest& request, RpcCall& call) {
    call.Audit(fmt::format("promote service {}{}", Quote(request.service()),
                           request.force() ? ", by force" : ""));
    return Move(request, [&](const View& view, const Service& service) {
      return PromoteIfSound(view, service, request.force(), Who(call), SystemClock().WallNow());
    });
  });
  add(rpc::kRollBack, Role::kAdministrator, [this](const ChangeRequest& request, RpcCall& call) {
    call.Audit("roll back service " + Quote(request.service()));
    const std::string reason = fmt::format("asked for by {}{}{}", Who(call),
                                           request.reason().empty() ? "" : ": ", request.reason());
    return Move(request, [&](const View& /*view*/, const Service& service) {
      return RollBack(service, reason, SystemClock().WallNow());
    });
  });
  add(rpc::kRemove, Role::kAdministrator, [this](const ChangeRequest& request, RpcCall& call) {
    call.Audit("remove service " + Quote(request.service()));
    return OnLoop<Result<Rollout>>([&] { return sidecar_.Remove(request.service()); });
  });
}

}  // namespace ark::gray
