// SPDX-License-Identifier: GPL-2.0-or-later

// Runs one libark client in an AioContext.
//
// QEMU calls a driver from its main loop and from an iothread, so the client is used only between
// bridge_lock() and a call that unlocks. Coroutines are woken without the lock.
#pragma once

// clang-format off
#include "qemu-block/compat.h"
// clang-format on

#include <ark/ark.h>

typedef struct Bridge Bridge;

// The context of a request whose callback is bridge_on_done.
typedef struct Request {
  Bridge* bridge;
  Coroutine* coroutine;
  int result;
  Error* error;
  QSIMPLEQ_ENTRY(Request) next;
} Request;

// `directory` may be NULL. Returns NULL on failure.
Bridge* bridge_new(const char* directory, Error** errp);
// Requires a detached bridge. Frees the client and its volumes.
void bridge_free(Bridge* bridge);

void bridge_attach(Bridge* bridge, AioContext* context);
void bridge_detach(Bridge* bridge);

// Requests made between these leave together. They nest.
void bridge_begin_batch(Bridge* bridge);
void bridge_end_batch(Bridge* bridge);

ark_client* bridge_lock(Bridge* bridge);
void bridge_unlock(Bridge* bridge);
// Unlocks after a blocking request, and passes on its result.
int bridge_unlock_with(Bridge* bridge, int result, Error** errp);
// Under the lock, runs the client until a callback has cleared `*busy` or the time is up.
void bridge_wait(Bridge* bridge, const bool* busy, int64_t limit_ns);

// A coroutine calls bridge_co_begin(), which locks; makes one request with bridge_on_done and
// `request`; and calls bridge_co_finish(), which unlocks, yields and returns the request's result.
void coroutine_fn bridge_co_begin(Bridge* bridge, Request* request);
ark_callback bridge_on_done;
int coroutine_fn bridge_co_finish(Request* request, Error** errp);
