// SPDX-License-Identifier: GPL-2.0-or-later

#include <poll.h>
#include <semaphore.h>
#include <sys/eventfd.h>

#include "qemu-block/compat.h"

enum { HANDLERS_MAX = 64 };

// A watched descriptor, or a bottom half. It is free while it has no action.
typedef struct Handler {
  AioContext* context;
  Action* action;
  void* opaque;
  int fd;
  bool due;
} Handler;

struct AioContext {
  pthread_mutex_t mutex;  // Not held while a handler runs.
  int notifier;
  Handler handlers[HANDLERS_MAX];
};

struct Coroutine {
  bool ready;
  sem_t woken;
};

static __thread Coroutine current_coroutine;

static void* run_iothread(void* opaque) {
  AioContext* context = opaque;
  for (;;) {
    struct pollfd fds[HANDLERS_MAX + 1] = {[HANDLERS_MAX] = {context->notifier, POLLIN}};
    pthread_mutex_lock(&context->mutex);
    for (int i = 0; i < HANDLERS_MAX; i++) {
      fds[i] = (struct pollfd){context->handlers[i].action ? context->handlers[i].fd : -1, POLLIN};
    }
    pthread_mutex_unlock(&context->mutex);
    poll(fds, HANDLERS_MAX + 1, -1);
    eventfd_t count = 0;
    eventfd_read(context->notifier, &count);
    for (int i = 0; i < HANDLERS_MAX; i++) {
      pthread_mutex_lock(&context->mutex);
      const Handler handler = context->handlers[i];
      context->handlers[i].due = false;
      pthread_mutex_unlock(&context->mutex);
      const bool readable = fds[i].revents != 0 && fds[i].fd == handler.fd;
      if (handler.action != NULL && (handler.due || readable)) handler.action(handler.opaque);
    }
  }
  return NULL;
}

AioContext* start_iothread(void) {
  AioContext* context = g_new0(AioContext, 1);
  pthread_mutex_init(&context->mutex, NULL);
  context->notifier = eventfd(0, EFD_NONBLOCK);
  pthread_t thread = 0;
  g_assert(pthread_create(&thread, NULL, run_iothread, context) == 0);
  return context;
}

static Handler* add(Handler handler) {
  AioContext* context = handler.context;
  pthread_mutex_lock(&context->mutex);
  Handler* slot = context->handlers;
  while (slot->action != NULL) g_assert(++slot < context->handlers + HANDLERS_MAX);
  *slot = handler;
  pthread_mutex_unlock(&context->mutex);
  eventfd_write(context->notifier, 1);
  return slot;
}

void compat_watch_fd(AioContext* context, int fd, Action* on_readable, void* opaque) {
  pthread_mutex_lock(&context->mutex);
  for (int i = 0; i < HANDLERS_MAX; i++) {
    if (context->handlers[i].fd == fd) context->handlers[i] = (Handler){0};
  }
  pthread_mutex_unlock(&context->mutex);
  if (on_readable != NULL) add((Handler){context, on_readable, opaque, fd});
}

QEMUBH* aio_bh_new(AioContext* context, Action* action, void* opaque) {
  return add((Handler){context, action, opaque, -1});
}

static void set_due(QEMUBH* half, bool due) {
  pthread_mutex_lock(&half->context->mutex);
  half->due = due;
  pthread_mutex_unlock(&half->context->mutex);
  if (due) eventfd_write(half->context->notifier, 1);
}

void qemu_bh_schedule(QEMUBH* half) { set_due(half, true); }
void qemu_bh_cancel(QEMUBH* half) { set_due(half, false); }

void qemu_bh_delete(QEMUBH* half) {
  AioContext* context = half->context;
  pthread_mutex_lock(&context->mutex);
  *half = (Handler){0};
  pthread_mutex_unlock(&context->mutex);
}

Coroutine* qemu_coroutine_self(void) {
  if (!current_coroutine.ready) sem_init(&current_coroutine.woken, 0, 0);
  current_coroutine.ready = true;
  return &current_coroutine;
}

void qemu_coroutine_yield(void) { g_assert(sem_wait(&current_coroutine.woken) == 0); }
void aio_co_wake(Coroutine* coroutine) { sem_post(&coroutine->woken); }
