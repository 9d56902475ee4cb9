#pragma once

#include <string>
#include <string_view>

#include "base/fd.h"
#include "base/text/json.h"

namespace ark {

// A running QEMU's monitor. Calls block for a bounded time, and events are ignored.
class Qmp {
 public:
  // To a unix socket, as made by `-qmp unix:PATH,server=on,wait=off`.
  static Result<Qmp> Connect(const std::string& path);

  // The "return" member of the reply.
  Result<Json> Call(std::string_view command, const Json& arguments = Json::Object());

 private:
  explicit Qmp(Fd socket) : socket_(std::move(socket)) {}
  Result<Json> Receive();

  Fd socket_;
  std::string received_;
};

}  // namespace ark
