// SPDX-License-Identifier: GPL-2.0-or-later

#include "qemu-block/bridge.h"

#include <poll.h>

enum {
  // For one cluster and one choice of threads. Each costs a descriptor for every server thread.
  LINKS_MAX = 8,
  // An iothread may take the event that a blocked caller is waiting for.
  RECHECK_MS = 2,
  // A turn of QEMU's loop costs several polls, and its other events wait for about this long.
  POLL_TURN_NS = 20 * 1000,
};

typedef struct Link Link;

// A link in one AioContext. It stays, doing nothing, when its bridges have left.
typedef struct Port {
  Link* link;
  AioContext* context;
  int bridges;
  // Does what a handler or a batch has put off, should QEMU wait for it in a nested event loop.
  QEMUBH* backstop;
  bool backstop_due;
  struct Port* next;
} Port;

// A client and the bridges that share it.
//
// A handler or a deferred call may still run after the last disk has closed. So links are reused
// but never freed, and `client` is NULL in between.
struct Link {
  char* key;
  int bridges;
  bool sealed;

  QemuMutex mutex;  // For all below, and for ports and bridges.
  ark_client* client;
  Port* ports;
  GSList* closing;  // Freed bridges, whose volumes are waiting for a last request.
  int batches;
  bool unsent;
  QSIMPLEQ_HEAD(, Request) finished;
  Port* polling_port;  // Of the last request, if that may be polled for.
};

struct Bridge {
  Link* link;
  Port* port;
  bool poll;
  bool sealing;
  // These outlive the disk, which does not wait for absent servers when it closes.
  bool measuring;
  bool measured;
  uint64_t allocated_bytes;
};

static GSList* links;

static void lock(Link* link) { qemu_mutex_lock(&link->mutex); }
static void unlock(Link* link) { qemu_mutex_unlock(&link->mutex); }

static Link* new_link(void) {
  Link* link = g_new0(Link, 1);
  qemu_mutex_init(&link->mutex);
  QSIMPLEQ_INIT(&link->finished);
  links = g_slist_prepend(links, link);
  return link;
}

static Link* choose_link(const ark_client_options* options, Error** errp) {
  g_autofree char* key = g_strdup_printf("%" PRIu64 " %s %s", options->transmit_threads,
                                         options->transmit_cpus ? options->transmit_cpus : "-",
                                         options->directory ? options->directory : "");
  Link* idlest = NULL;
  Link* unused = NULL;
  int count = 0;
  for (const GSList* each = links; each != NULL; each = each->next) {
    Link* link = each->data;
    if (link->bridges == 0) unused = link;
    if (link->bridges == 0 || strcmp(link->key, key) != 0) continue;
    count++;
    if (idlest == NULL || link->bridges < idlest->bridges) idlest = link;
  }
  if (count >= LINKS_MAX) return idlest;

  ark_client* client = NULL;
  const int result = ark_client_create(options, &client);
  if (result < 0) {
    error_setg_errno(errp, -result, "cannot create an Ark client");
    return NULL;
  }
  Link* link = unused != NULL ? unused : new_link();
  g_free(link->key);
  link->key = g_steal_pointer(&key);
  lock(link);
  link->client = client;
  unlock(link);
  return link;
}

Bridge* bridge_new(const ark_client_options* options, Error** errp) {
  Link* link = choose_link(options, errp);
  if (link == NULL) return NULL;
  link->bridges++;
  Bridge* bridge = g_new0(Bridge, 1);
  bridge->link = link;
  return bridge;
}

static void on_closed(void* context, int result, const char* message) {
  Bridge* bridge = context;
  bridge->link->closing = g_slist_remove(bridge->link->closing, bridge);
  g_free(bridge);
}

void bridge_free(Bridge* bridge, ark_volume* volume) {
  Link* link = bridge->link;
  lock(link);
  link->closing = g_slist_prepend(link->closing, bridge);
  if (--link->bridges == 0) {
    ark_client_destroy(g_steal_pointer(&link->client));
    g_slist_free_full(g_steal_pointer(&link->closing), g_free);
  } else if (volume != NULL) {
    ark_close(volume, on_closed, bridge);
    ark_submit(link->client);
  } else {
    on_closed(bridge, 0, "");
  }
  unlock(link);
}

ark_client* bridge_lock(Bridge* bridge) {
  lock(bridge->link);
  return bridge->link->client;
}

void bridge_unlock(Bridge* bridge) { unlock(bridge->link); }

static void schedule_backstop(Port* port) {
  if (port == NULL || port->bridges == 0 || port->backstop_due) return;
  port->backstop_due = true;
  qemu_bh_schedule(port->backstop);
}

static bool is_polling(const Port* port) {
  const Link* link = port->link;
  return link->polling_port == port && link->client != NULL && ark_expects_reply(link->client);
}

static void submit(Link* link) {
  if (link->unsent && link->client != NULL) ark_submit(link->client);
  link->unsent = false;
  if (!QSIMPLEQ_EMPTY(&link->finished)) return;
  for (Port* port = link->ports; port != NULL; port = port->next) {
    if (is_polling(port)) {
      // A bottom half that is due keeps the context awake, and still lets it serve everything else.
      schedule_backstop(port);
    } else if (port->backstop_due) {
      port->backstop_due = false;
      qemu_bh_cancel(port->backstop);
    }
  }
}

// Takes the lock over from its caller, and unlocks.
static void wake_finished(Port* port) {
  Link* link = port->link;
  compat_begin_deferring();
  while (!QSIMPLEQ_EMPTY(&link->finished)) {
    Coroutine* coroutine = QSIMPLEQ_FIRST(&link->finished)->coroutine;
    QSIMPLEQ_REMOVE_HEAD(&link->finished, next);
    if (!QSIMPLEQ_EMPTY(&link->finished)) schedule_backstop(port);
    unlock(link);
    aio_co_wake(coroutine);
    lock(link);
  }
  submit(link);
  unlock(link);
  compat_end_deferring();
}

static void on_readable(void* opaque) {
  Port* port = opaque;
  lock(port->link);
  if (port->link->client != NULL) ark_poll(port->link->client, 0);
  wake_finished(port);
}

static void on_backstop(void* opaque) {
  Port* port = opaque;
  Link* link = port->link;
  lock(link);
  port->backstop_due = false;
  const int64_t end = get_clock() + POLL_TURN_NS;
  while (QSIMPLEQ_EMPTY(&link->finished) && is_polling(port) && get_clock() < end) {
    if (ark_poll(link->client, 0) > 0) break;
    unlock(link);
    ark_yield();
    lock(link);
  }
  wake_finished(port);
}

void bridge_attach(Bridge* bridge, AioContext* context, bool poll) {
  Link* link = bridge->link;
  lock(link);
  Port* port = link->ports;
  while (port != NULL && port->context != context) port = port->next;
  if (port == NULL) {
    port = g_new(Port, 1);
    *port = (Port){.link = link, .context = context, .next = link->ports};
    link->ports = port;
  }
  bridge->port = port;
  bridge->poll = poll;
  if (port->bridges++ == 0) {
    port->backstop = aio_bh_new(context, on_backstop, port);
    compat_watch_fd(context, ark_client_fd(link->client), on_readable, port);
  }
  if (!QSIMPLEQ_EMPTY(&link->finished)) schedule_backstop(port);
  unlock(link);
}

static void hand_over_finished(Link* link) {
  if (QSIMPLEQ_EMPTY(&link->finished)) return;
  for (Port* port = link->ports; port != NULL; port = port->next) schedule_backstop(port);
}

void bridge_detach(Bridge* bridge) {
  Link* link = bridge->link;
  lock(link);
  Port* port = g_steal_pointer(&bridge->port);
  if (--port->bridges == 0) {
    compat_watch_fd(port->context, ark_client_fd(link->client), NULL, NULL);
    qemu_bh_delete(g_steal_pointer(&port->backstop));
    port->backstop_due = false;
    if (link->polling_port == port) link->polling_port = NULL;
    hand_over_finished(link);
    submit(link);
  }
  unlock(link);
}

void bridge_begin_batch(Bridge* bridge) {
  lock(bridge->link);
  bridge->link->batches++;
  unlock(bridge->link);
}

void bridge_end_batch(Bridge* bridge) {
  lock(bridge->link);
  if (--bridge->link->batches == 0) submit(bridge->link);
  unlock(bridge->link);
}

void coroutine_fn bridge_co_begin(Bridge* bridge, Request* request) {
  *request = (Request){.bridge = bridge, .coroutine = qemu_coroutine_self()};
  Link* link = bridge->link;
  lock(link);
  link->polling_port = bridge->poll ? bridge->port : NULL;
}

void bridge_on_done(void* context, int result, const char* message) {
  Request* request = context;
  Link* link = request->bridge->link;
  request->busy = false;
  request->result = result;
  if (result < 0) error_setg(&request->error, "%s", message);
  if (request->coroutine != NULL) QSIMPLEQ_INSERT_TAIL(&link->finished, request, next);
}

// Coroutines that are about to be woken often make the next requests, which then leave with these.
static void submit_unless_held(void* opaque) {
  Link* link = opaque;
  lock(link);
  if (link->batches == 0 && QSIMPLEQ_EMPTY(&link->finished)) submit(link);
  unlock(link);
}

static int outcome_of(Request* request, Error** errp) {
  if (request->result < 0) error_propagate(errp, request->error);
  return request->result;
}

int coroutine_fn bridge_co_finish(Request* request, Error** errp) {
  Bridge* bridge = request->bridge;
  Link* link = bridge->link;
  link->unsent = true;
  unlock(link);
  compat_defer(submit_unless_held, link);
  lock(link);
  if (link->unsent) schedule_backstop(bridge->port);
  unlock(link);
  // Another thread may have finished it already. QEMU then resumes us in our own thread, later.
  qemu_coroutine_yield();
  return outcome_of(request, errp);
}

// Called and returns with the lock held.
static void wait_while(Link* link, const bool* busy, int64_t deadline) {
  for (;;) {
    ark_poll(link->client, 0);
    hand_over_finished(link);
    if (!*busy || get_clock() >= deadline) return;
    struct pollfd events = {.fd = ark_client_fd(link->client), .events = POLLIN};
    const bool sealed = link->sealed;
    if (!sealed) unlock(link);
    poll(&events, 1, RECHECK_MS);
    if (!sealed) lock(link);
  }
}

ark_client* bridge_begin(Bridge* bridge, Request* request) {
  *request = (Request){.bridge = bridge, .busy = true};
  return bridge_lock(bridge);
}

int bridge_finish(Request* request, Error** errp) {
  wait_while(request->bridge->link, &request->busy, INT64_MAX);
  bridge_unlock(request->bridge);
  return outcome_of(request, errp);
}

static void on_measured(void* context, int result, const char* message) {
  Bridge* bridge = context;
  bridge->measuring = false;
  bridge->measured = result == 0;
}

int64_t bridge_allocated(Bridge* bridge, ark_volume* volume, int64_t limit_ns) {
  bridge_lock(bridge);
  if (!bridge->measuring) {
    bridge->measuring = true;
    ark_allocated(volume, &bridge->allocated_bytes, on_measured, bridge);
    wait_while(bridge->link, &bridge->measuring, get_clock() + limit_ns);
  }
  const int64_t bytes = bridge->measured ? (int64_t)bridge->allocated_bytes : -EIO;
  bridge_unlock(bridge);
  return bytes;
}

static void on_sealed(void* bridge, int result, const char* message) {
  ((Bridge*)bridge)->sealing = false;
}

void bridge_begin_seal(Bridge* bridge, ark_volume* volume) {
  if (!bridge->link->sealed) lock(bridge->link);
  bridge->link->sealed = true;
  bridge->sealing = true;
  ark_deactivate(volume, on_sealed, bridge);
  ark_submit(bridge->link->client);
}

void bridge_finish_seal(Bridge* bridge, int64_t deadline) {
  if (bridge->sealing) wait_while(bridge->link, &bridge->sealing, deadline);
}
