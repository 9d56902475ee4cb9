// SPDX-License-Identifier: GPL-2.0-or-later

// One open volume or point, and the BlockDriver callbacks that move its data.
#pragma once

#include "qemu-block/bridge.h"

// The opaque of a BlockDriverState.
typedef struct Disk {
  char* name;  // VOLUME or VOLUME@WHEN.
  bool is_point;
  bool has_own_directory;
  bool poll;
  char* nbd_uri;  // If it was opened as an export of the gateway.
  Bridge* bridge;
  ark_volume* volume;
  // True exactly while QEMU has the node writable and active, or is reopening it to be so.
  bool is_writer;
  pid_t opener;
  QLIST_ENTRY(Disk) next;

  int last_failure;  // Atomic.
} Disk;

int coroutine_fn disk_co_preadv(BlockDriverState* bs, int64_t offset, int64_t bytes,
                                QEMUIOVector* qiov, BdrvRequestFlags flags);
int coroutine_fn disk_co_pwritev(BlockDriverState* bs, int64_t offset, int64_t bytes,
                                 QEMUIOVector* qiov, BdrvRequestFlags flags);
int coroutine_fn disk_co_pwrite_zeroes(BlockDriverState* bs, int64_t offset, int64_t bytes,
                                       BdrvRequestFlags flags);
int coroutine_fn disk_co_pdiscard(BlockDriverState* bs, int64_t offset, int64_t bytes);
int coroutine_fn disk_co_block_status(BlockDriverState* bs, bool want_zero, int64_t offset,
                                      int64_t bytes, int64_t* pnum, int64_t* map,
                                      BlockDriverState** file);
int coroutine_fn disk_co_truncate(BlockDriverState* bs, int64_t size, bool exact,
                                  PreallocMode prealloc, BdrvRequestFlags flags, Error** errp);
int64_t disk_getlength(BlockDriverState* bs);
int64_t disk_get_allocated(BlockDriverState* bs);
void disk_refresh_limits(BlockDriverState* bs, Error** errp);

// From now on `driver` opens the NBD nodes that name an export of a cluster's gateway.
void dispatch_nbd_to(BlockDriver* driver);
void add_snapshot_calls(BlockDriver* driver);
