// SPDX-License-Identifier: GPL-2.0-or-later

// `qemu-img snapshot`. Ark's snapshots have no numbers, so a name is also the id.

#include "qemu-block/disk.h"

static int report(int result, Error* error) {
  if (result < 0) error_report_err(error);
  return result;
}

static int create_snapshot(BlockDriverState* bs, QEMUSnapshotInfo* snapshot) {
  Disk* disk = bs->opaque;
  Error* error = NULL;
  Request request;
  ark_create_snapshot(bridge_begin(disk->bridge, &request), disk->name, snapshot->name,
                      bridge_on_done, &request);
  const int result = bridge_finish(&request, &error);
  return report(result, error);
}

static int delete_snapshot(BlockDriverState* bs, const char* id, const char* name, Error** errp) {
  Disk* disk = bs->opaque;
  Request request;
  ark_remove_snapshot(bridge_begin(disk->bridge, &request), disk->name, name != NULL ? name : id,
                      bridge_on_done, &request);
  return bridge_finish(&request, errp);
}

static int go_to_snapshot(BlockDriverState* bs, const char* id) {
  const Disk* disk = bs->opaque;
  error_report("an open volume cannot be rolled back; run 'ark revert %s@%s'", disk->name, id);
  return -ENOTSUP;
}

static int list_snapshots(BlockDriverState* bs, QEMUSnapshotInfo** snapshots) {
  Disk* disk = bs->opaque;
  if (disk->is_point) return -ENOTSUP;
  g_autofree ark_entry* entries = NULL;
  size_t room = 0;
  size_t count = 64;
  while (count > room) {
    room = count;
    entries = g_renew(ark_entry, entries, room);
    Error* error = NULL;
    Request request;
    ark_list_snapshots(bridge_begin(disk->bridge, &request), disk->name, entries, &count,
                       bridge_on_done, &request);
    if (bridge_finish(&request, &error) < 0) {
      // Any other error would make `qemu-img info` fail whenever the stores are away.
      warn_reportf_err(error, "cannot list the snapshots: ");
      return -ENOTSUP;
    }
  }
  *snapshots = g_new0(QEMUSnapshotInfo, count);
  for (size_t i = 0; i < count; i++) {
    QEMUSnapshotInfo* snapshot = &(*snapshots)[i];
    pstrcpy(snapshot->id_str, sizeof snapshot->id_str, entries[i].name);
    pstrcpy(snapshot->name, sizeof snapshot->name, entries[i].name);
    snapshot->date_sec = entries[i].unix_ns / NANOSECONDS_PER_SECOND;
    snapshot->date_nsec = entries[i].unix_ns % NANOSECONDS_PER_SECOND;
    snapshot->icount = UINT64_MAX;
  }
  return (int)count;
}

void add_snapshot_calls(BlockDriver* driver) {
  driver->bdrv_snapshot_create = create_snapshot;
  driver->bdrv_snapshot_delete = delete_snapshot;
  driver->bdrv_snapshot_goto = go_to_snapshot;
  driver->bdrv_snapshot_list = list_snapshots;
}
