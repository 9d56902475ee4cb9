// SPDX-License-Identifier: GPL-2.0-or-later

#include "qemu-block/bridge.h"

struct Bridge {
  // A handler may still be running in an iothread that the bridge has left, or may wake a coroutine
  // that closes the disk. So the bridge is counted, and `client` is NULL once it has been freed.
  int references;
  QemuMutex mutex;
  ark_client* client;
  AioContext* context;
  // Does what a handler or a batch has put off, should QEMU wait for it in a nested event loop.
  QEMUBH* backstop;
  int batches;
  QSIMPLEQ_HEAD(, Request) finished;
};

static void unref(void* opaque) {
  Bridge* bridge = opaque;
  if (qatomic_dec_fetch(&bridge->references) > 0) return;
  qemu_mutex_destroy(&bridge->mutex);
  g_free(bridge);
}

Bridge* bridge_new(const char* directory, Error** errp) {
  const ark_client_options options = {.struct_size = sizeof options, .directory = directory};
  ark_client* client = NULL;
  const int result = ark_client_create(&options, &client);
  if (result < 0) {
    error_setg_errno(errp, -result, "cannot create an Ark client");
    return NULL;
  }
  Bridge* bridge = g_new0(Bridge, 1);
  bridge->references = 1;
  qemu_mutex_init(&bridge->mutex);
  bridge->client = client;
  QSIMPLEQ_INIT(&bridge->finished);
  return bridge;
}

void bridge_free(Bridge* bridge) {
  ark_client_destroy(bridge_lock(bridge));
  bridge->client = NULL;
  bridge_unlock(bridge);
  unref(bridge);
}

ark_client* bridge_lock(Bridge* bridge) {
  qemu_mutex_lock(&bridge->mutex);
  return bridge->client;
}

void bridge_unlock(Bridge* bridge) { qemu_mutex_unlock(&bridge->mutex); }

int bridge_unlock_with(Bridge* bridge, int result, Error** errp) {
  if (result < 0) error_setg(errp, "%s", ark_last_error(bridge->client));
  bridge_unlock(bridge);
  return result;
}

static void schedule_backstop(Bridge* bridge) {
  if (bridge->backstop != NULL) qemu_bh_schedule(bridge->backstop);
}

static void submit(Bridge* bridge) {
  if (bridge->client != NULL) ark_submit(bridge->client);
  if (bridge->backstop != NULL && QSIMPLEQ_EMPTY(&bridge->finished))
    qemu_bh_cancel(bridge->backstop);
}

static void process(void* opaque) {
  Bridge* bridge = opaque;
  qatomic_inc(&bridge->references);
  if (bridge_lock(bridge) != NULL) ark_poll(bridge->client, 0);
  // The woken coroutines often make the next requests.
  bridge->batches++;
  while (!QSIMPLEQ_EMPTY(&bridge->finished)) {
    Coroutine* coroutine = QSIMPLEQ_FIRST(&bridge->finished)->coroutine;
    QSIMPLEQ_REMOVE_HEAD(&bridge->finished, next);
    if (!QSIMPLEQ_EMPTY(&bridge->finished)) schedule_backstop(bridge);
    bridge_unlock(bridge);
    aio_co_wake(coroutine);
    bridge_lock(bridge);
  }
  bridge->batches--;
  submit(bridge);
  bridge_unlock(bridge);
  unref(bridge);
}

void bridge_attach(Bridge* bridge, AioContext* context) {
  qatomic_inc(&bridge->references);
  const int fd = ark_client_fd(bridge_lock(bridge));
  bridge->context = context;
  bridge->backstop = aio_bh_new(context, process, bridge);
  bridge_unlock(bridge);
  compat_watch_fd(context, fd, process, bridge);
}

void bridge_detach(Bridge* bridge) {
  AioContext* context = bridge->context;
  compat_watch_fd(context, ark_client_fd(bridge_lock(bridge)), NULL, NULL);
  qemu_bh_delete(bridge->backstop);
  bridge->backstop = NULL;
  bridge->context = NULL;
  bridge_unlock(bridge);
  if (context == qemu_get_current_aio_context()) {
    unref(bridge);
  } else {
    aio_bh_schedule_oneshot(context, unref, bridge);
  }
}

void bridge_begin_batch(Bridge* bridge) {
  bridge_lock(bridge);
  bridge->batches++;
  bridge_unlock(bridge);
}

void bridge_end_batch(Bridge* bridge) {
  bridge_lock(bridge);
  if (--bridge->batches == 0) submit(bridge);
  bridge_unlock(bridge);
}

void bridge_wait(Bridge* bridge, const bool* busy, int64_t limit_ns) {
  const int64_t deadline = get_clock() + limit_ns;
  for (int64_t left = limit_ns; *busy && left > 0; left = deadline - get_clock()) {
    ark_poll(bridge->client, left);
  }
  if (!QSIMPLEQ_EMPTY(&bridge->finished)) schedule_backstop(bridge);
}

void coroutine_fn bridge_co_begin(Bridge* bridge, Request* request) {
  *request = (Request){.bridge = bridge, .coroutine = qemu_coroutine_self()};
  bridge_lock(bridge);
}

void bridge_on_done(void* context, int result, const char* message) {
  Request* request = context;
  request->result = result;
  if (result < 0) error_setg(&request->error, "%s", message);
  QSIMPLEQ_INSERT_TAIL(&request->bridge->finished, request, next);
}

int coroutine_fn bridge_co_finish(Request* request, Error** errp) {
  Bridge* bridge = request->bridge;
  if (bridge->batches > 0) {
    schedule_backstop(bridge);
  } else {
    submit(bridge);
  }
  bridge_unlock(bridge);
  qemu_coroutine_yield();
  if (request->result < 0) error_propagate(errp, request->error);
  return request->result;
}
