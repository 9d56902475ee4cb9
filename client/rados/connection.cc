#include "client/rados/connection.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <mutex>

#include "client/rados/courier.h"

namespace ark::ceph {
namespace {

// Leaves no call on a helper thread waiting for ever.
constexpr const char* kHostOperationSeconds = "30";
constexpr Duration kConnectingPatience = 5s;

struct Hosts {
  struct Entry {
    std::timed_mutex connecting;
    std::shared_ptr<Connection> connection;  // Under `mutex`.
  };
  std::mutex mutex;
  std::map<std::string, Entry> entries;  // Never erased from.
};

// Never destroyed: a helper may outlast AwaitHelpers().
Hosts& TheHosts() {
  static auto* const hosts = new Hosts();
  return *hosts;
}

void DisconnectAll() {
  {
    const std::scoped_lock lock(TheHosts().mutex);
    for (auto& [locator, entry] : TheHosts().entries) entry.connection.reset();
  }
  AwaitHelpers();
}

Error PoolGone() {
  return {ErrorCode::kNotFound,
          "the pool has been deleted from Ceph; make another, and restore "
          "the volumes into it with `ark restore`"};
}

}  // namespace

Result<std::shared_ptr<Connection>> Connection::Create(const std::string& entity) {
  ARK_TRY(LoadRados());
  rados_t handle = nullptr;
  // The library makes a pipe on standard error non-blocking, and then the program's own output gets
  // lost whenever the pipe is full.
  static std::mutex creating;
  const std::scoped_lock lock(creating);
  const int flags = fcntl(STDERR_FILENO, F_GETFL);
  const int result = Rados().create2(&handle, "ceph", entity.c_str(), 0);
  if (flags >= 0) fcntl(STDERR_FILENO, F_SETFL, flags);
  if (result < 0) return RadosError(result, "starting librados");
  return std::make_shared<Connection>(handle);
}

Connection::~Connection() {
  StartHelper([handle = handle_] { Rados().shutdown(handle); }, true);
}

Status Connection::Set(const std::string& name, const std::string& value) const {
  const int result = Rados().conf_set(handle_, name.c_str(), value.c_str());
  return result < 0 ? Status(RadosError(result, "setting Ceph's option " + name)) : Status();
}

Status Connection::Connect(const Locator& locator, const std::string& entity) const {
  ARK_TRY(Set("client_mount_timeout", "5"));
  ARK_TRY(Set("rados_mon_op_timeout", "10"));
  // Past these limits the library would block the caller's loop. The caller has its own.
  ARK_TRY(Set("objecter_inflight_ops", "0"));
  ARK_TRY(Set("objecter_inflight_op_bytes", "0"));
  ARK_TRY(Set("log_to_stderr", "false"));
  ARK_TRY(Set("err_to_stderr", "false"));
  const int result = Rados().connect(handle_);
  // Only now, so that it runs before the destructors of what the library has made.
  static std::once_flag registered;
  std::call_once(registered, [] { ARK_CHECK(std::atexit(DisconnectAll) == 0); });
  const std::string doing = fmt::format("connecting to Ceph as {}", entity);
  if (result == -ENOENT) {
    return Error(ErrorCode::kDenied,
                 fmt::format("{}: {} leads to no monitor, or to no keyring that this user can read",
                             doing, locator.config));
  }
  if (result < 0) return RadosError(result, doing);
  ARK_ASSIGN(const std::string fsid, Fsid());
  if (locator.fsid.empty() || fsid == locator.fsid) return {};
  return Error(ErrorCode::kInvalid,
               fmt::format("{} leads to Ceph cluster {}, but the pool is in {}; correct the file",
                           locator.config, fsid, locator.fsid));
}

Result<std::shared_ptr<Connection>> Connection::OfHost(const Locator& locator) {
  Hosts& hosts = TheHosts();
  std::unique_lock lock(hosts.mutex);
  Hosts::Entry& entry = hosts.entries[EncodeLocator(locator)];
  lock.unlock();
  const std::unique_lock connecting(entry.connecting, kConnectingPatience);
  if (!connecting) return RadosError(-ETIMEDOUT, "connecting to Ceph");
  lock.lock();
  if (entry.connection) return entry.connection;
  lock.unlock();

  const std::string entity = "client." + locator.user;
  ARK_ASSIGN(std::shared_ptr<Connection> made, Create(entity));
  if (const int result = Rados().conf_read_file(made->handle_, locator.config.c_str());
      result < 0) {
    return Error::FromErrno(-result, "reading Ceph's configuration " + locator.config);
  }
  ARK_TRY(made->Set("rados_osd_op_timeout", kHostOperationSeconds));
  ARK_TRY(made->Connect(locator, entity));
  lock.lock();
  entry.connection = made;
  return made;
}

void Connection::ForgetHost(const Locator& locator) {
  const std::scoped_lock lock(TheHosts().mutex);
  TheHosts().entries[EncodeLocator(locator)].connection.reset();
}

Result<std::shared_ptr<Connection>> Connection::With(const Locator& locator, const Access& access) {
  ARK_ASSIGN(std::shared_ptr<Connection> made, Create(access.entity));
  ARK_TRY(made->Set("keyring", "/dev/null"));
  // A guest waits for Ceph however long it takes, whatever the monitors suggest.
  ARK_TRY(made->Set("rados_osd_op_timeout", "0"));
  for (const auto& [name, value] : access.options) ARK_TRY(made->Set(name, value));
  ARK_TRY(made->Connect(locator, access.entity));
  return made;
}

Result<std::string> Connection::Fsid() const {
  std::array<char, 64> text{};
  const int result = Rados().cluster_fsid(handle_, text.data(), text.size());
  if (result < 0) return RadosError(result, "asking for Ceph's fsid");
  return std::string(text.data());
}

Result<std::string> Connection::Option(const char* name) const {
  std::array<char, 256> text{};
  const int result = Rados().conf_get(handle_, name, text.data(), text.size());
  if (result < 0) return RadosError(result, fmt::format("reading Ceph's option {}", name));
  return std::string(text.data());
}

Result<std::string> Connection::Command(const Json& command) const {
  const std::string text = command.Dump();
  const char* words = text.c_str();
  char* output = nullptr;
  char* remark = nullptr;
  std::size_t output_bytes = 0;
  std::size_t remark_bytes = 0;
  const int result = Rados().mon_command(handle_, &words, 1, "", 0, &output, &output_bytes, &remark,
                                         &remark_bytes);
  std::string answer(std::string_view(output, output_bytes));
  const std::string why(std::string_view(remark, remark_bytes));
  Rados().buffer_free(output);
  Rados().buffer_free(remark);
  if (result >= 0) return answer;
  return RadosError(result, fmt::format("`ceph {}`{}", command["prefix"].AsString().value_or(""),
                                        why.empty() ? "" : " (" + why + ")"));
}

Result<Json> Connection::Query(Json command) const {
  command.Set("format", "json");
  ARK_ASSIGN(const std::string answer, Command(command));
  Result<Json> parsed = Json::Parse(answer);
  // The parser's message might quote a key.
  if (!parsed) return Error(ErrorCode::kInvalid, "an answer of Ceph's monitors is not JSON");
  return parsed;
}

Status Connection::AwaitLatestMap() const {
  const int result = Rados().wait_for_latest_osdmap(handle_);
  return result < 0 ? Status(RadosError(result, "fetching Ceph's map")) : Status();
}

Result<std::shared_ptr<Context>> Context::Open(std::shared_ptr<Connection> connection,
                                               const Locator& locator, std::string name) {
  rados_ioctx_t io = nullptr;
  const int result = Rados().ioctx_create2(connection->handle(), locator.pool, &io);
  if (result == -ENOENT) return PoolGone();
  if (result < 0) return RadosError(result, "opening Ceph's pool " + locator.pool_name);
  Rados().ioctx_set_namespace(io, name.c_str());
  return std::make_shared<Context>(std::move(connection), io, std::move(name));
}

Context::~Context() { Rados().ioctx_destroy(io_); }

Result<std::string> Context::PoolName() const {
  std::array<char, 1024> text{};
  const int result = Rados().ioctx_get_pool_name(io_, text.data(), text.size());
  if (result == -ENOENT) return PoolGone();
  if (result < 0) return RadosError(result, "naming Ceph's pool");
  return std::string(text.data());
}

}  // namespace ark::ceph
