#include "client/rados/space.h"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>

namespace ark::ceph {
namespace {

constexpr Duration kReconnectDelay = 500ms;

}  // namespace

void Transaction::RequireNew() {
  Rados().write_op_create(op(), LIBRADOS_CREATE_EXCLUSIVE, nullptr);
}

void Transaction::Require(const char* attribute, std::string_view value) {
  Rados().write_op_cmpxattr(op(), attribute, LIBRADOS_CMPXATTR_OP_EQ, value.data(), value.size());
}

void Transaction::Set(const char* attribute, std::string_view value) {
  Rados().write_op_setxattr(op(), attribute, value.data(), value.size());
}

void Transaction::Write(std::uint64_t offset, Bytes data) {
  Rados().write_op_write(op(), reinterpret_cast<const char*>(data.data()), data.size(), offset);
}

void Transaction::Zero(ByteRange range) { Rados().write_op_zero(op(), range.offset, range.length); }

void Transaction::Remove() { Rados().write_op_remove(op()); }

void Transaction::Call(const char* object_class, const char* method, std::string_view input) {
  Rados().write_op_exec(op(), object_class, method, input.data(), input.size(), nullptr);
}

// Owns all that the library writes to, until both the library and the caller are done with it.
struct Space::Request : Courier::Errand {
  Request(Courier& courier, std::shared_ptr<Context> used)
      : Errand(courier), context(std::move(used)) {
    Rados().aio_create_completion2(this, OnComplete, &completion);
  }
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request() {
    if (attributes != nullptr) Rados().getxattrs_end(attributes);
    if (read != nullptr) Rados().release_read_op(read);
    Rados().aio_release(completion);
  }

  static void OnComplete(rados_completion_t /*completion*/, void* request) {
    Finish(std::move(static_cast<Request*>(request)->in_flight));
  }

  std::shared_ptr<Context> context;
  std::shared_ptr<Request> in_flight;  // Itself.
  rados_completion_t completion = nullptr;
  rados_read_op_t read = nullptr;
  rados_xattrs_iter_t attributes = nullptr;
  int attributes_result = 0;
  Buffer data;
  std::size_t data_bytes = 0;
  int data_result = 0;
};

Task<Status> Space::Ready() {
  if (context_) co_return Status();
  const BootTime began = loop_.Now();
  Turnstile::Turn turn(connecting_);
  co_await turn.Wait();
  while (!context_) {
    Result<std::shared_ptr<Context>> made = co_await connect_(*this);
    if (made) {
      context_ = std::move(*made);
    } else if (!made.Is(ErrorCode::kUnavailable) && !made.Is(ErrorCode::kTimedOut)) {
      co_return made.error();
    } else if (limit_ != Duration() && loop_.Now() - began >= limit_) {
      co_return Error(ErrorCode::kTimedOut, made.error().message());
    } else {
      co_await loop_.Sleep(kReconnectDelay);
    }
  }
  co_return Status();
}

template <typename Start>
Task<Result<int>> Space::Send(std::shared_ptr<Request> request, Start start) {
  request->in_flight = request;
  if (const int refused = start(); refused < 0) {
    request->in_flight.reset();
    co_return refused;
  }
  // Or abandoned requests would pile up in the library while Ceph is away.
  const auto abandon = [](Request* left) {
    if (!left->done()) Rados().aio_cancel(left->context->io(), left->completion);
  };
  const std::unique_ptr<Request, decltype(abandon)> sent(request.get());
  ARK_CO_TRY(co_await courier_.Await(*request, limit_));
  const int result = Rados().aio_get_return_value(request->completion);
  // A deleted pool has no objects either, but is not an empty disk.
  if (result == -ENOENT) ARK_CO_TRY(context_->PoolName());
  co_return result;
}

Task<Result<std::optional<Object>>> Space::Read(std::string name, ByteRange range) {
  if (!context_) ARK_CO_TRY(co_await Ready());
  const auto request = std::make_shared<Request>(courier_, context_);
  request->read = Rados().create_read_op();
  Rados().read_op_getxattrs(request->read, &request->attributes, &request->attributes_result);
  if (range.length > 0) {
    request->data = Buffer::Allocate(range.length);
    Rados().read_op_read(request->read, range.offset, range.length, request->data.As<char>().data(),
                         &request->data_bytes, &request->data_result);
  }
  const auto start = [&] {
    return Rados().aio_read_op_operate(request->read, context_->io(), request->completion,
                                       name.c_str(), LIBRADOS_OPERATION_NOFLAG);
  };
  ARK_CO_ASSIGN(int result, co_await Send(request, start));
  if (result == -ENOENT) co_return std::optional<Object>();
  if (result >= 0) result = std::min(request->attributes_result, request->data_result);

  Object object{.data = std::move(request->data)};
  while (result >= 0) {
    const char* attribute = nullptr;
    const char* value = nullptr;
    std::size_t length = 0;
    result = Rados().getxattrs_next(request->attributes, &attribute, &value, &length);
    if (attribute == nullptr) break;
    if (std::string_view(attribute) == kStateAttribute)
      object.state = std::string_view(value, length);
    if (std::string_view(attribute) == kStampAttribute)
      object.stamp = std::string_view(value, length);
  }
  if (result < 0)
    co_return RadosError(result, fmt::format("reading {}/{}", context_->name(), name));
  std::ranges::fill(object.data.bytes().subspan(request->data_bytes), std::byte{0});
  co_return std::optional(std::move(object));
}

Task<Result<bool>> Space::Apply(std::string name, const Transaction& transaction) {
  const auto request = std::make_shared<Request>(courier_, context_);
  // With this flag a full pool refuses what needs space, instead of holding back even discards.
  const auto start = [&] {
    return Rados().aio_write_op_operate(transaction.op(), context_->io(), request->completion,
                                        name.c_str(), nullptr, LIBRADOS_OPERATION_FULL_TRY);
  };
  ARK_CO_ASSIGN(const int result, co_await Send(request, start));
  if (result >= 0) co_return true;
  if (result == -ECANCELED || result == -EEXIST || result == -ENOENT) co_return false;
  co_return RadosError(result, fmt::format("changing {}/{}", context_->name(), name));
}

}  // namespace ark::ceph
