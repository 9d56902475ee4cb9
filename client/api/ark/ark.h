/* SPDX-License-Identifier: MIT */

/*
 * libark: Ark volumes, and their past, from any event loop.
 *
 * Requests. Every function that ends in (ark_callback* done, void* context) makes a request.
 *   - With a callback, it returns 0 at once. The callback is called exactly once, from ark_poll(),
 *     even if the arguments were bad. Requests leave together at the next ark_submit() or
 *     ark_poll().
 *   - With done == NULL, it blocks and returns 0 or a negative errno, which ark_last_error()
 *     describes. Other requests progress meanwhile, but their callbacks wait for ark_poll().
 * Memory that a request fills must stay valid until it ends. Everything else is copied by the call.
 *
 * Threads. A client and its volumes are used by one thread at a time, which may change with every
 * call, and do not survive fork(). Separate clients share nothing. The library starts no thread
 * unless `transmit_threads` asks for some, and those never call back or touch the caller's memory.
 *
 * Compatibility. Functions and flags are only ever added. Option structs start with their size and
 * grow at the end, with zero as every default; an option that this version does not know is
 * refused with -ENOTSUP unless it is zero.
 */
#ifndef ARK_ARK_H
#define ARK_ARK_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size): this is C. */
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum {
  /* Offsets, lengths and sizes are multiples of this. */
  ARK_SECTOR_BYTES = 512,
  /* The unit of allocation. Writes aligned to it are the fastest. */
  ARK_BLOCK_BYTES = 4096,
  /* The most that one read or write may carry. */
  ARK_TRANSFER_BYTES_MAX = 64 << 20,
  ARK_TRANSMIT_THREADS_MAX = 64
};

typedef struct ark_client ark_client;
typedef struct ark_volume ark_volume;

/*
 * `result` is 0 or a negative errno. `message` describes a failure, is "" otherwise, and is valid
 * until the callback returns. A callback may call anything except ark_client_destroy().
 */
typedef void ark_callback(void* context, int result, const char* message);

/* The library's version, such as "0.1.0". */
const char* ark_version(void);

/*
 * Receives the warnings of every client, such as why requests are waiting; `priority` is syslog's.
 * The default, NULL, is silence. Set it before creating clients. It must not call the library.
 */
typedef void ark_logger(int priority, const char* message);
void ark_set_logger(ark_logger* logger);

/* ---- Clients ---- */

typedef struct ark_client_options {
  size_t struct_size;
  /* The cluster's folder. NULL means $ARK_DIR, or its default. */
  const char* directory;
  /*
   * Threads that send and receive for the client, each for some of the servers. Writes are still
   * numbered and ordered in the calls. With 0, the calls do it all.
   */
  uint64_t transmit_threads;
  /* Pins those threads to these CPUs in turn, as in "2,4-7". NULL leaves them the caller's. */
  const char* transmit_cpus;
} ark_client_options;

/*
 * Contacts nobody yet. `options` may be NULL. Returns 0 or a negative errno, whose cause goes to
 * the logger.
 */
int ark_client_create(const ark_client_options* options, ark_client** client);

/*
 * Waits for no server. Abandons unfinished requests without calling back, and frees the volumes
 * that are still open as a crash would: close writers first. NULL is ignored.
 */
void ark_client_destroy(ark_client* client);

/* The message of the last blocking request, valid until the next. */
const char* ark_last_error(const ark_client* client);

/* Call ark_poll() whenever this is readable. It never changes; do not read or close it. */
int ark_client_fd(const ark_client* client);

/* Sends the requests made so far. Never blocks, and calls no callback. */
void ark_submit(ark_client* client);

/*
 * Sends requests, receives replies, and calls the callbacks of finished requests; returns how many.
 * Requests made by those callbacks are sent too. While there are requests but none has finished, it
 * waits for up to `timeout_ns`, or without limit if that is negative.
 */
int ark_poll(ark_client* client, int64_t timeout_ns);

/*
 * For event loops that can poll, as a waiting ark_poll() does by itself. While the first returns 1,
 * a lone request should end sooner than a sleeping thread would wake: call ark_poll() with a
 * timeout of 0, and ark_yield() in between. That lets other threads have the core.
 */
int ark_expects_reply(const ark_client* client);
void ark_yield(void);

/* ---- Volumes ---- */

/* Makes a volume that reads as zeros. -EEXIST if the name is taken. */
int ark_create(ark_client* client, const char* name, uint64_t size, ark_callback* done,
               void* context);

enum {
  /* Opens and then does ark_activate(). */
  ARK_OPEN_ACTIVATE = 1 << 0,
  /* For imports: changes wait for the history to keep up, instead of leaving a gap in it. */
  ARK_OPEN_BULK = 1 << 1
};

typedef struct ark_open_options {
  size_t struct_size;
  uint64_t flags;
  /* Fail a request that has waited this long for servers. With 0, it waits until they return. */
  uint64_t stall_limit_ns;
} ark_open_options;

/*
 * `name` is VOLUME, or VOLUME@WHEN for a read-only point of its history. `options` may be NULL.
 * `*volume` stays NULL on failure.
 */
int ark_open(ark_client* client, const char* name, const ark_open_options* options,
             ark_volume** volume, ark_callback* done, void* context);

/* Waits for the volume's requests, deactivates it, and frees it whatever the result. */
int ark_close(ark_volume* volume, ark_callback* done, void* context);

/*
 * Becomes the volume's one writer, and learns its current size. -EBUSY while another writer is
 * alive. Should a newer writer take over, changes fail with -ESTALE.
 */
int ark_activate(ark_volume* volume, ark_callback* done, void* context);

enum {
  /* Fail with -ESTALE unless the volume's last writer had the same tenure. */
  ARK_ACTIVATE_RESUME = 1 << 0
};

/*
 * The same, for a writer that may die and return. `tenure` is a random number, not zero, that it
 * keeps across its restarts.
 */
int ark_activate_as(ark_volume* volume, uint64_t tenure, uint64_t flags, ark_callback* done,
                    void* context);

/* Waits for changes in flight, seals the history, and stops being the writer. Reads still work. */
int ark_deactivate(ark_volume* volume, ark_callback* done, void* context);

uint64_t ark_size(const ark_volume* volume);

/* A name can pass to another volume; an id is never reused in its cluster. A point's is 0. */
uint64_t ark_id(const ark_volume* volume);

/* For a point, returns 1 and the instant that WHEN resolved to. For a live volume, returns 0. */
int ark_point_time(const ark_volume* volume, int64_t* unix_ns);

/* ---- Listings and snapshots ---- */

typedef struct ark_entry {
  /* When the volume was created, or the snapshot's instant. */
  int64_t unix_ns;
  char name[136];
} ark_entry;

/*
 * Volumes by name, and snapshots by time. `*count` is the room in `entries` at the call, and on
 * success the number that exist. If that is larger, only the first ones were filled in.
 */
int ark_list_volumes(ark_client* client, ark_entry* entries, size_t* count, ark_callback* done,
                     void* context);
int ark_list_snapshots(ark_client* client, const char* volume, ark_entry* entries, size_t* count,
                       ark_callback* done, void* context);

/* Names the present, and ends when the stores hold it. -EEXIST if the name is taken. */
int ark_create_snapshot(ark_client* client, const char* volume, const char* snapshot,
                        ark_callback* done, void* context);
int ark_remove_snapshot(ark_client* client, const char* volume, const char* snapshot,
                        ark_callback* done, void* context);

/* ---- Data ---- */

int ark_readv(ark_volume* volume, uint64_t offset, const struct iovec* iov, size_t count,
              ark_callback* done, void* context);

/*
 * Writes, zeroing and resizing need an active volume. Each is durable on every replica when it
 * succeeds, so there is no flush. Overlapping changes take effect in the order of the calls.
 * The data is copied before this function returns.
 */
int ark_writev(ark_volume* volume, uint64_t offset, const struct iovec* iov, size_t count,
               ark_callback* done, void* context);

/* Makes a range of any length read as zeros, and frees its space: this is also discard. */
int ark_zero(ark_volume* volume, uint64_t offset, uint64_t length, ark_callback* done,
             void* context);

/* Added space reads as zeros. */
int ark_resize(ark_volume* volume, uint64_t size, ark_callback* done, void* context);

enum {
  /* Reads as zeros and takes no space. Ignore flags that you do not know. */
  ARK_EXTENT_HOLE = 1 << 0
};

typedef struct ark_extent {
  uint64_t offset;
  uint64_t length;
  uint64_t flags;
} ark_extent;

/*
 * Describes the range from its start with adjacent extents: at least one, and perhaps not enough to
 * reach its end. `*count` is the room in `extents` at the call, and the number filled on success.
 */
int ark_block_status(ark_volume* volume, uint64_t offset, uint64_t length, ark_extent* extents,
                     size_t* count, ark_callback* done, void* context);

/* The space that one replica takes. */
int ark_allocated(ark_volume* volume, uint64_t* bytes, ark_callback* done, void* context);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size) */

#endif
