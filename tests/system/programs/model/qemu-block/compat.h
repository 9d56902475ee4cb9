// SPDX-License-Identifier: GPL-2.0-or-later

// Stands in for QEMU beneath the driver's bridge.c, because ThreadSanitizer can follow neither the
// stock QEMU's atomics nor its coroutines. A coroutine is a thread here, so all of them run at
// once.
#pragma once

#include <errno.h>
#include <glib.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/queue.h>

// NOLINTBEGIN(readability-identifier-naming): QEMU's names.
#define coroutine_fn
#define QemuMutex pthread_mutex_t
#define qemu_mutex_init(mutex) pthread_mutex_init(mutex, NULL)
#define qemu_mutex_lock pthread_mutex_lock
#define qemu_mutex_unlock pthread_mutex_unlock
#define get_clock() (g_get_monotonic_time() * 1000)
#define QSIMPLEQ_HEAD STAILQ_HEAD
#define QSIMPLEQ_ENTRY STAILQ_ENTRY
#define QSIMPLEQ_INIT STAILQ_INIT
#define QSIMPLEQ_EMPTY STAILQ_EMPTY
#define QSIMPLEQ_FIRST STAILQ_FIRST
#define QSIMPLEQ_INSERT_TAIL STAILQ_INSERT_TAIL
#define QSIMPLEQ_REMOVE_HEAD STAILQ_REMOVE_HEAD

typedef char Error;
#define error_setg(errp, ...) (*(errp) = g_strdup_printf(__VA_ARGS__))
#define error_setg_errno(errp, number, ...) error_setg(errp, __VA_ARGS__)
#define error_propagate(errp, error) (*(errp) = (error))

#define compat_begin_deferring()
#define compat_end_deferring()
#define compat_defer(action, opaque) (action)(opaque)
// NOLINTEND(readability-identifier-naming)

typedef struct AioContext AioContext;
typedef struct Coroutine Coroutine;
typedef struct Handler QEMUBH;
typedef void Action(void* opaque);

// It runs until the process ends.
AioContext* start_iothread(void);
void compat_watch_fd(AioContext* context, int fd, Action* on_readable, void* opaque);

QEMUBH* aio_bh_new(AioContext* context, Action* action, void* opaque);
void qemu_bh_schedule(QEMUBH* half);
void qemu_bh_cancel(QEMUBH* half);
void qemu_bh_delete(QEMUBH* half);

Coroutine* qemu_coroutine_self(void);
void qemu_coroutine_yield(void);
void aio_co_wake(Coroutine* coroutine);
