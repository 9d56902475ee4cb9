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
  const int result =
      ark_create_snapshot(bridge_lock(disk->bridge), disk->name, snapshot->name, NULL, NULL);
  bridge_unlock_with(disk->bridge, result, &error);
  return report(result, error);
}

static int delete_snapshot(BlockDriverState* bs, const char* id, const char* name, Error** errp) {
  Disk* disk = bs->opaque;
  const int result = ark_remove_snapshot(bridge_lock(disk->bridge), disk->name,
                                         name != NULL ? name : id, NULL, NULL);
  return bridge_unlock_with(disk->bridge, result, errp);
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
    const int result =
        ark_list_snapshots(bridge_lock(disk->bridge), disk->name, entries, &count, NULL, NULL);
    if (bridge_unlock_with(disk->bridge, result, &error) < 0) {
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
