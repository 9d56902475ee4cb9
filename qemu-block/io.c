// SPDX-License-Identifier: GPL-2.0-or-later

// A change is durable on every replica when it completes. So every write is FUA, and QEMU's flush,
// which covers only completed writes, succeeds without a callback.

#include "qemu-block/disk.h"

enum {
  // QEMU splits longer requests, which keeps their copies small next to the history's ring.
  TRANSFER_BYTES_MAX = 4 << 20,
  // QEMU asks for the allocation with its big lock held, so absent servers must not keep it long.
  MEASURE_LIMIT_NS = 1000 * SCALE_MS,
};

// A guest learns only that a request failed, so the reason goes to QEMU's log, once for each run of
// like failures. ENOSPC is kept because QEMU pauses the guest on it.
static int coroutine_fn finish_io(Disk* disk, Request* request) {
  Error* error = NULL;
  const int result = bridge_co_finish(request, &error);
  const bool is_news = qatomic_read(&disk->last_failure) != result;
  if (is_news) qatomic_set(&disk->last_failure, result);
  if (result == 0) return 0;
  if (is_news) error_report("ark://%s: %s", disk->name, error_get_pretty(error));
  error_free(error);
  return result == -ENOSPC ? -ENOSPC : -EIO;
}

int coroutine_fn disk_co_preadv(BlockDriverState* bs, int64_t offset, int64_t bytes,
                                QEMUIOVector* qiov, BdrvRequestFlags flags) {
  Disk* disk = bs->opaque;
  Request request;
  bridge_co_begin(disk->bridge, &request);
  ark_readv(disk->volume, offset, qiov->iov, qiov->niov, bridge_on_done, &request);
  return finish_io(disk, &request);
}

int coroutine_fn disk_co_pwritev(BlockDriverState* bs, int64_t offset, int64_t bytes,
                                 QEMUIOVector* qiov, BdrvRequestFlags flags) {
  Disk* disk = bs->opaque;
  Request request;
  bridge_co_begin(disk->bridge, &request);
  ark_writev(disk->volume, offset, qiov->iov, qiov->niov, bridge_on_done, &request);
  return finish_io(disk, &request);
}

int coroutine_fn disk_co_pdiscard(BlockDriverState* bs, int64_t offset, int64_t bytes) {
  Disk* disk = bs->opaque;
  Request request;
  bridge_co_begin(disk->bridge, &request);
  ark_zero(disk->volume, offset, bytes, bridge_on_done, &request);
  return finish_io(disk, &request);
}

// Volumes are thin and cannot reserve space, so zeros take none even without BDRV_REQ_MAY_UNMAP.
int coroutine_fn disk_co_pwrite_zeroes(BlockDriverState* bs, int64_t offset, int64_t bytes,
                                       BdrvRequestFlags flags) {
  return disk_co_pdiscard(bs, offset, bytes);
}

int coroutine_fn disk_co_block_status(BlockDriverState* bs, bool want_zero, int64_t offset,
                                      int64_t bytes, int64_t* pnum, int64_t* map,
                                      BlockDriverState** file) {
  Disk* disk = bs->opaque;
  ark_extent extent = {.length = bytes};
  // Otherwise QEMU asks only whether this node decides the contents, which it always does.
  if (want_zero) {
    size_t count = 1;
    Request request;
    bridge_co_begin(disk->bridge, &request);
    ark_block_status(disk->volume, offset, bytes, &extent, &count, bridge_on_done, &request);
    const int result = finish_io(disk, &request);
    if (result < 0) return result;
  }
  *pnum = (int64_t)extent.length;
  *map = offset;
  *file = bs;
  return BDRV_BLOCK_OFFSET_VALID |
         ((extent.flags & ARK_EXTENT_HOLE) ? BDRV_BLOCK_ZERO : BDRV_BLOCK_DATA);
}

int coroutine_fn disk_co_truncate(BlockDriverState* bs, int64_t size, bool exact,
                                  PreallocMode prealloc, BdrvRequestFlags flags, Error** errp) {
  Disk* disk = bs->opaque;
  if (prealloc != PREALLOC_MODE_OFF) {
    error_setg(errp, "Ark volumes are thin and cannot be preallocated; use preallocation=off");
    return -ENOTSUP;
  }
  Request request;
  bridge_co_begin(disk->bridge, &request);
  ark_resize(disk->volume, size, bridge_on_done, &request);
  return bridge_co_finish(&request, errp);
}

int64_t disk_getlength(BlockDriverState* bs) {
  Disk* disk = bs->opaque;
  bridge_lock(disk->bridge);
  const uint64_t size = ark_size(disk->volume);
  bridge_unlock(disk->bridge);
  return (int64_t)size;
}

int64_t disk_get_allocated(BlockDriverState* bs) {
  Disk* disk = bs->opaque;
  return bridge_allocated(disk->bridge, disk->volume, MEASURE_LIMIT_NS);
}

void disk_refresh_limits(BlockDriverState* bs, Error** errp) {
  bs->bl.request_alignment = ARK_SECTOR_BYTES;
  bs->bl.max_transfer = TRANSFER_BYTES_MAX;
}
