#include "proto/history/store_client.h"

#include "proto/control/rpc.h"
#include "proto/history/messages.h"

namespace ark {
namespace {

// A frozen store delays each question by this much; a live one answers from memory.
constexpr Duration kQueryLimit = 3s;
constexpr Duration kDownQueryLimit = 200ms;
constexpr Duration kChangeLimit = 10s;
constexpr Duration kReadLimit = 60s;
constexpr Duration kVerifyLimit = std::chrono::hours(7 * 24);

class RemoteStore final : public StoreApi {
 public:
  RemoteStore(const std::string& address, bool down)
      : address_(address), down_(down), channel_(RpcChannel::To(address, Role::kStorage)) {}

  Result<StreamPosition> Open(const VolumeFacts& facts, std::uint32_t lane) override {
    spb::OpenRequest request;
    *request.mutable_facts() = ToMessage(facts);
    request.set_lane(lane);
    ARK_ASSIGN(const auto position, Call<spb::Position>(store_rpc::kOpen, request, kChangeLimit));
    return FromMessage(position);
  }

  Result<StreamPosition> Append(const HistoryKey& key, std::uint64_t serial,
                                std::span<const std::string> batches) override {
    spb::AppendRequest request;
    *request.mutable_key() = ToMessage(key);
    request.set_serial(serial);
    // Lent to the request, which only reads them, to save a copy of every byte of history.
    auto& lent = *request.mutable_batches();
    for (const std::string& batch : batches) {
      lent.UnsafeArenaAddAllocated(const_cast<std::string*>(&batch));
    }
    const auto reply = Call<spb::Position>(store_rpc::kAppend, request, kChangeLimit);
    lent.UnsafeArenaExtractSubrange(0, lent.size(), nullptr);
    ARK_ASSIGN(const auto position, reply);
    return FromMessage(position);
  }

  Result<spb::QueryReply> Query(const spb::QueryRequest& request) override {
    return Call<spb::QueryReply>(store_rpc::kQuery, request, down_ ? kDownQueryLimit : kQueryLimit);
  }
  Status Keep(const spb::KeepRequest& request) override {
    ARK_TRY(Call<spb::Done>(store_rpc::kKeep, request, kChangeLimit));
    return {};
  }
  Result<spb::VerifyReply> Verify(const spb::VerifyRequest& request) override {
    // A frozen store must not hold the caller for the whole of the long limit.
    spb::QueryRequest probe;
    probe.set_name(request.name());
    ARK_TRY(Query(probe));
    return Call<spb::VerifyReply>(store_rpc::kVerify, request, kVerifyLimit);
  }
  Result<spb::DiffReply> Diff(const spb::DiffRequest& request) override {
    return Call<spb::DiffReply>(store_rpc::kDiff, request, kReadLimit);
  }
  Result<spb::FetchReply> Fetch(const spb::FetchRequest& request) override {
    return Call<spb::FetchReply>(store_rpc::kFetch, request, kChangeLimit);
  }

 private:
  template <typename Reply>
  Result<Reply> Call(const char* method, const RpcMessage& request, Duration limit) {
    Reply reply;
    const Status called = channel_->Call(method, request, reply, limit);
    if (called) return reply;
    std::string_view cause = called.error().message();
    if (cause.starts_with(address_ + ": ")) cause.remove_prefix(address_.size() + 2);
    return Error(called.error().code(), std::string(cause))
        .While("the store at " + address_ + (down_ ? ", which is down" : ""));
  }

  std::string address_;
  bool down_;
  std::shared_ptr<RpcChannel> channel_;
};

}  // namespace

std::shared_ptr<StoreApi> ConnectStore(const std::string& address) {
  return std::make_shared<RemoteStore>(address, /*down=*/false);
}

std::shared_ptr<StoreApi> ConnectDownStore(const std::string& address) {
  return std::make_shared<RemoteStore>(address, /*down=*/true);
}

}  // namespace ark
