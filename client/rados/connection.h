#pragma once

// The calls here block, so they belong on a helper thread. They are safe on any, and so is
// destruction, which does not block.

#include <memory>
#include <string>

#include "base/text/json.h"
#include "client/rados/format.h"
#include "client/rados/library.h"

namespace ark::ceph {

// One client of Ceph, with an address of its own: the unit that Ceph can shut out.
class Connection {
 public:
  // With the host's files and key. The process shares one for each pool.
  static Result<std::shared_ptr<Connection>> OfHost(const Locator& locator);
  // The next OfHost() reads the files and connects anew. It does not block.
  static void ForgetHost(const Locator& locator);
  // A new one. It reads no file.
  static Result<std::shared_ptr<Connection>> With(const Locator& locator, const Access& access);

  explicit Connection(rados_t handle) : handle_(handle) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  rados_t handle() const { return handle_; }
  Result<std::string> Fsid() const;
  Result<std::string> Option(const char* name) const;
  // A command for the monitors, as `ceph` would send it.
  Result<std::string> Command(const Json& command) const;
  // The same, with an answer in JSON.
  Result<Json> Query(Json command) const;
  Status AwaitLatestMap() const;

 private:
  static Result<std::shared_ptr<Connection>> Create(const std::string& entity);
  Status Set(const std::string& name, const std::string& value) const;
  Status Connect(const Locator& locator, const std::string& entity) const;

  rados_t handle_;
};

// One namespace of the pool, through one connection.
class Context {
 public:
  static Result<std::shared_ptr<Context>> Open(std::shared_ptr<Connection> connection,
                                               const Locator& locator, std::string name);
  Context(std::shared_ptr<Connection> connection, rados_ioctx_t io, std::string name)
      : connection_(std::move(connection)), io_(io), name_(std::move(name)) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  const Connection& connection() const { return *connection_; }
  rados_ioctx_t io() const { return io_; }
  const std::string& name() const { return name_; }
  // kNotFound once the pool has been deleted. It does not block.
  Result<std::string> PoolName() const;

 private:
  std::shared_ptr<Connection> connection_;
  rados_ioctx_t io_;
  std::string name_;
};

}  // namespace ark::ceph
