#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/buffer.h"
#include "base/turnstile.h"
#include "client/rados/connection.h"
#include "client/rados/courier.h"

namespace ark::ceph {

// Steps that Ceph applies to one object, all or none. Each copies its arguments. It needs a space
// that is ready.
class Transaction {
 public:
  Transaction() : op_(Rados().create_write_op(), Rados().release_write_op) {}

  // The conditions.
  void RequireNew();
  void Require(const char* attribute, std::string_view value);

  void Set(const char* attribute, std::string_view value);
  void Write(std::uint64_t offset, Bytes data);
  // Frees the space. The object and its attributes stay.
  void Zero(ByteRange range);
  void Remove();
  void Call(const char* object_class, const char* method, std::string_view input);

  rados_write_op_t op() const { return op_.get(); }

 private:
  std::unique_ptr<void, void (*)(rados_write_op_t)> op_;
};

// An object at one instant. A missing attribute is empty.
struct Object {
  std::string state{};
  std::string stamp{};
  Buffer data{};  // As long as was asked for, with zeros past the object's end.
};

// The objects of one namespace, for the coroutines of one loop. It outlives its tasks.
class Space {
 public:
  using Connect = std::function<Task<Result<std::shared_ptr<Context>>>(Space&)>;

  // `limit` is on each request, and zero is for ever.
  Space(Reactor& reactor, Duration limit, Connect connect)
      : loop_(reactor),
        limit_(limit),
        connect_(std::move(connect)),
        courier_(reactor),
        connecting_(reactor) {}

  Loop& loop() const { return loop_; }
  void set_limit(Duration limit) { limit_ = limit; }

  // Connects, unless that is done. Read() does so too.
  Task<Status> Ready();
  // Once it is ready.
  const std::shared_ptr<Context>& context() const { return context_; }

  // Nothing if there is no such object.
  Task<Result<std::optional<Object>>> Read(std::string name, ByteRange range = {});
  // False if a condition failed, or the object to be removed is missing. A transaction that timed
  // out, or whose task was cancelled, may still be applied.
  Task<Result<bool>> Apply(std::string name, const Transaction& transaction);

  // On a helper thread; see Courier::Run().
  template <typename Work>
  auto Run(Work work) {
    return courier_.Run(std::move(work), limit_);
  }

 private:
  struct Request;
  template <typename Start>
  Task<Result<int>> Send(std::shared_ptr<Request> request, Start start);

  Loop& loop_;
  Duration limit_;
  Connect connect_;
  Courier courier_;
  Turnstile connecting_;
  std::shared_ptr<Context> context_;
};

}  // namespace ark::ceph
