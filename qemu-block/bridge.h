// SPDX-License-Identifier: GPL-2.0-or-later

// Joins one disk to a libark client, and runs that client in the disk's AioContext.
//
// The first disks of a process have a client each, so that their iothreads never meet. Later ones
// share those, which bounds the connections and descriptors however many disks there are.
//
// Requests come from the main loop and from any number of iothreads, so a client is used only
// between a call that locks and one that unlocks. The lock is never held while waiting for a server
// or while waking a coroutine. Bridges are made and freed under QEMU's big lock.
#pragma once

// clang-format off
#include "qemu-block/compat.h"
// clang-format on

#include <ark/ark.h>

typedef struct Bridge Bridge;

// The context of a request whose callback is bridge_on_done.
typedef struct Request {
  Bridge* bridge;
  Coroutine* coroutine;  // NULL if the caller blocks.
  bool busy;
  int result;
  Error* error;
  QSIMPLEQ_ENTRY(Request) next;
} Request;

// Returns NULL on failure.
Bridge* bridge_new(const ark_client_options* options, Error** errp);
// Requires a detached bridge. Also frees its volume, if any, which must not be active.
void bridge_free(Bridge* bridge, ark_volume* volume);

// With `poll`, the context does not sleep during a lone request while such requests are quick.
void bridge_attach(Bridge* bridge, AioContext* context, bool poll);
void bridge_detach(Bridge* bridge);

// Requests made between these leave together. They nest.
void bridge_begin_batch(Bridge* bridge);
void bridge_end_batch(Bridge* bridge);

ark_client* bridge_lock(Bridge* bridge);
void bridge_unlock(Bridge* bridge);

// A coroutine calls bridge_co_begin(), which locks; makes one request with bridge_on_done and
// `request`; and calls bridge_co_finish(), which unlocks, yields and returns the request's result.
void coroutine_fn bridge_co_begin(Bridge* bridge, Request* request);
ark_callback bridge_on_done;
int coroutine_fn bridge_co_finish(Request* request, Error** errp);
// The same, but the second blocks its thread and runs none of QEMU's events.
ark_client* bridge_begin(Bridge* bridge, Request* request);
int bridge_finish(Request* request, Error** errp);

// Blocks for at most `limit_ns`, and then gives an earlier answer or -EIO.
int64_t bridge_allocated(Bridge* bridge, ark_volume* volume, int64_t limit_ns);

// For a process that is exiting. The first starts to deactivate the volume, and the second waits
// for that until `deadline` on get_clock(). The client stays locked for good, so that no iothread
// fails a guest's write on the way out.
void bridge_begin_seal(Bridge* bridge, ark_volume* volume);
void bridge_finish_seal(Bridge* bridge, int64_t deadline);
