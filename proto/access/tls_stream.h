#pragma once

// Any stream, behind a TLS 1.3 handshake whose pre-shared key is a ticket's secret. Both ends prove
// that they know it. The caller then chooses whether the rest is encrypted or plain; a plain stream
// passes its buffers through untouched.

#include <functional>
#include <memory>
#include <optional>

#include "base/loop.h"
#include "base/network.h"
#include "proto/access/credentials.h"

namespace ark {

// The stream takes sends at once. A refusal arrives as OnClosed() with kDenied.
std::unique_ptr<Stream> ConnectWith(Loop& loop, Network& network, const std::string& address,
                                    const Pass& pass);

// Begins the server's side at once. `done` is called once, from inside a call on `accepted`, with
// what the peer has proved: a Pass without a ticket if it did not even try. The result is started
// only after that.
std::unique_ptr<Stream> Challenge(Loop& loop, std::unique_ptr<Stream> accepted,
                                  std::function<void(Result<Pass>)> done);

}  // namespace ark
