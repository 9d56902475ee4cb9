// SPDX-License-Identifier: GPL-2.0-or-later

// QEMU's headers, and everything that the driver uses that differs between QEMU's releases.
#pragma once

// clang-format off
#include "qemu/osdep.h"
// clang-format on

#include "block/block_int.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "qemu/error-report.h"
#include "qemu/module.h"
#include "qemu/option.h"

#if QEMU_VERSION_MAJOR == 7 && QEMU_VERSION_MINOR == 2

#include "qapi/qmp/qdict.h"

// Fields of BlockDriver.
#define COMPAT_OPEN bdrv_file_open
#define COMPAT_GETLENGTH bdrv_getlength
#define COMPAT_GET_INFO bdrv_get_info
#define COMPAT_GET_ALLOCATED bdrv_get_allocated_file_size
#define COMPAT_SET_BATCHING(driver, begin, end) \
  ((driver)->bdrv_io_plug = (begin), (driver)->bdrv_io_unplug = (end))

static inline void compat_begin_deferring(void) {}
static inline void compat_end_deferring(void) {}
static inline void compat_defer(void (*action)(void*), void* opaque) { action(opaque); }

// The handler keeps running in a drained section, which waits for the replies that it receives.
static inline void compat_watch_fd(AioContext* context, int fd, IOHandler* on_readable,
                                   void* opaque) {
  aio_set_fd_handler(context, fd, false, on_readable, NULL, NULL, NULL, opaque);
}

#elif QEMU_VERSION_MAJOR == 10 && QEMU_VERSION_MINOR == 0

#include "block/block-io.h"
#include "qemu/defer-call.h"
#include "qobject/qdict.h"

#define COMPAT_OPEN bdrv_open
#define COMPAT_GETLENGTH bdrv_co_getlength
#define COMPAT_GET_INFO bdrv_co_get_info
#define COMPAT_GET_ALLOCATED bdrv_co_get_allocated_file_size
// A driver is not told of a device's batches. It defers an action to the end of its thread's.
#define COMPAT_SET_BATCHING(driver, begin, end) ((void)(begin), (void)(end))
#define compat_begin_deferring defer_call_begin
#define compat_end_deferring defer_call_end
#define compat_defer defer_call

static inline void compat_watch_fd(AioContext* context, int fd, IOHandler* on_readable,
                                   void* opaque) {
  aio_set_fd_handler(context, fd, on_readable, NULL, NULL, NULL, opaque);
}

#else
#error "The driver supports QEMU 7.2 and 10.0. Configure with -Dqemu=disabled to do without it."
#endif
