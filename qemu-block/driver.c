// SPDX-License-Identifier: GPL-2.0-or-later

// The "ark" protocol: names, opening and creating, and when a node is its volume's writer.

#include "qemu-block/disk.h"

#define PREFIX "ark://"

static const int64_t kExitLimitNs = 15 * NANOSECONDS_PER_SECOND;

// Changed under QEMU's big lock.
static QLIST_HEAD(, Disk) open_disks = QLIST_HEAD_INITIALIZER(open_disks);

static QemuOptsList open_options = {
    .name = "ark",
    .head = QTAILQ_HEAD_INITIALIZER(open_options.head),
    .desc = {{"volume", QEMU_OPT_STRING, "VOLUME or VOLUME@WHEN"},
             {"dir", QEMU_OPT_STRING, "The cluster's folder, instead of $ARK_DIR"},
             {"bulk", QEMU_OPT_BOOL, "Make writes wait for the history instead of leaving a gap"},
             {"stall-limit", QEMU_OPT_NUMBER, "Seconds to wait for servers before failing IO"},
             {"transmit-threads", QEMU_OPT_NUMBER, "Threads that send and receive for the disk"},
             {"transmit-cpus", QEMU_OPT_STRING, "Pin those threads to these CPUs in turn"},
             {"poll", QEMU_OPT_BOOL, "Stay awake for a lone request while those are quick"},
             {"tenure", QEMU_OPT_NUMBER, "Names this writer across its restarts"},
             {"resume", QEMU_OPT_BOOL, "Fail unless the last writer had that tenure too"},
             {NULL}},
};

static QemuOptsList create_options = {
    .name = "ark-create",
    .head = QTAILQ_HEAD_INITIALIZER(create_options.head),
    .desc = {{BLOCK_OPT_SIZE, QEMU_OPT_SIZE, "Virtual disk size"}, {NULL}},
};

// Everything after the prefix is the name: WHEN may hold colons, spaces and signs.
static const char* name_in(const char* filename, Error** errp) {
  const char* name = NULL;
  if (strstart(filename, PREFIX, &name) && *name != '\0') return name;
  error_setg(errp, "'%s' names no Ark volume; write ark://VOLUME or ark://VOLUME@WHEN", filename);
  return NULL;
}

static void disk_parse_filename(const char* filename, QDict* options, Error** errp) {
  if (qdict_haskey(options, "volume")) {
    error_setg(errp, "give either '%s' or the option 'volume', not both", filename);
    return;
  }
  const char* name = name_in(filename, errp);
  if (name != NULL) qdict_put_str(options, "volume", name);
}

static bool is_qemu_img(void) { return strcmp(program_invocation_short_name, "qemu-img") == 0; }

static bool is_tool(void) {
  static const char* const tools[] = {"qemu-img", "qemu-io", "qemu-nbd", "qemu-storage-daemon",
                                      NULL};
  return g_strv_contains(tools, program_invocation_short_name);
}

static bool wants_to_write(int flags) {
  return (flags & (BDRV_O_RDWR | BDRV_O_INACTIVE)) == BDRV_O_RDWR;
}

static int set_writer(Disk* disk, bool writer, Error** errp) {
  if (disk->is_writer == writer) return 0;
  Request request;
  bridge_begin(disk->bridge, &request);
  (writer ? ark_activate : ark_deactivate)(disk->volume, bridge_on_done, &request);
  const int result = bridge_finish(&request, errp);
  disk->is_writer = writer && result == 0;
  return result;
}

// Trouble with the history must not fail a migration or a shutdown: the data is safe, and the agent
// heals the gap.
static void stop_writing(Disk* disk) {
  Error* error = NULL;
  if (set_writer(disk, false, &error) < 0) warn_reportf_err(error, PREFIX "%s: ", disk->name);
}

static int refuse_to_write_point(const Disk* disk, Error** errp) {
  error_setg(errp,
             "'%s' is a point in history and cannot be written. Open it read-only (qemu-io -r, "
             "read-only=on or snapshot=on), or make it a volume with 'ark restore'",
             disk->name);
  return -EROFS;
}

static ark_open_options options_for(QemuOpts* opts, int flags) {
  // That is how `qemu-img convert` opens its target. No guest is ever made to wait by default.
  const bool importing = (flags & BDRV_O_NO_FLUSH) && is_qemu_img();
  const uint64_t stall_seconds = MIN(qemu_opt_get_number(opts, "stall-limit", 0), UINT32_MAX);
  const bool activate = wants_to_write(flags) && qemu_opt_get_number(opts, "tenure", 0) == 0;
  return (ark_open_options){
      .struct_size = sizeof(ark_open_options),
      .flags = (activate ? ARK_OPEN_ACTIVATE : 0) |
               (qemu_opt_get_bool(opts, "bulk", importing) ? ARK_OPEN_BULK : 0),
      .stall_limit_ns = stall_seconds * NANOSECONDS_PER_SECOND,
  };
}

static int open_as_flagged(BlockDriverState* bs, QemuOpts* opts, Error** errp) {
  Disk* disk = bs->opaque;
  const ark_open_options options = options_for(opts, bs->open_flags);
  Request request;
  ark_open(bridge_begin(disk->bridge, &request), disk->name, &options, &disk->volume,
           bridge_on_done, &request);
  disk->is_writer = wants_to_write(bs->open_flags);
  const int opened = bridge_finish(&request, errp);
  if (opened < 0 || !disk->is_writer || (options.flags & ARK_OPEN_ACTIVATE)) return opened;
  bridge_begin(disk->bridge, &request);
  ark_activate_as(disk->volume, qemu_opt_get_number(opts, "tenure", 0),
                  qemu_opt_get_bool(opts, "resume", false) ? ARK_ACTIVATE_RESUME : 0,
                  bridge_on_done, &request);
  return bridge_finish(&request, errp);
}

static int open_volume(BlockDriverState* bs, QemuOpts* opts, Error** errp) {
  Disk* disk = bs->opaque;
  disk->name = g_strdup(qemu_opt_get(opts, "volume"));
  if (disk->name == NULL) {
    error_setg(errp, "name the Ark volume, as ark://VOLUME or with the option 'volume'");
    return -EINVAL;
  }
  disk->is_point = strchr(disk->name, '@') != NULL;
  if (disk->is_point && bdrv_apply_auto_read_only(bs, NULL, NULL) < 0) {
    return refuse_to_write_point(disk, errp);
  }
  disk->poll = qemu_opt_get_bool(opts, "poll", true);
  disk->has_own_directory = qemu_opt_get(opts, "dir") != NULL;
  const ark_client_options client = {
      .struct_size = sizeof client,
      .directory = qemu_opt_get(opts, "dir"),
      .transmit_threads = qemu_opt_get_number(opts, "transmit-threads", 0),
      .transmit_cpus = qemu_opt_get(opts, "transmit-cpus")};
  disk->bridge = bridge_new(&client, errp);
  if (disk->bridge == NULL) return -EIO;

  Error* error = NULL;
  int result = open_as_flagged(bs, opts, &error);
  // libvirt asks to write even a read-only disk or a backing file, which are granted for reading.
  if (result == -EROFS && disk->volume == NULL && bdrv_apply_auto_read_only(bs, NULL, NULL) == 0) {
    error_free(g_steal_pointer(&error));
    result = open_as_flagged(bs, opts, &error);
  }
  error_propagate(errp, error);
  return result;
}

static void disk_attach(BlockDriverState* bs, AioContext* to) {
  const Disk* disk = bs->opaque;
  // In a system emulator the main loop takes the big lock at each turn, and the guest needs that.
  const bool is_guests_loop = to == qemu_get_aio_context() && !is_tool();
  bridge_attach(disk->bridge, to, disk->poll && !is_guests_loop);
}

static int disk_open(BlockDriverState* bs, QDict* options, int flags, Error** errp) {
  Disk* disk = bs->opaque;
  QemuOpts* opts = qemu_opts_create(&open_options, NULL, 0, &error_abort);
  const int result =
      qemu_opts_absorb_qdict(opts, options, errp) ? open_volume(bs, opts, errp) : -EINVAL;
  qemu_opts_del(opts);
  if (result < 0) {
    if (disk->bridge != NULL) bridge_free(disk->bridge, disk->volume);
    g_free(disk->name);
    return result;
  }
  bs->supported_write_flags = BDRV_REQ_FUA;
  bs->supported_zero_flags = BDRV_REQ_FUA | BDRV_REQ_MAY_UNMAP | BDRV_REQ_NO_FALLBACK;
  bs->supported_truncate_flags = BDRV_REQ_ZERO_WRITE;
  disk_attach(bs, bdrv_get_aio_context(bs));
  disk->opener = getpid();
  QLIST_INSERT_HEAD(&open_disks, disk, next);
  return 0;
}

static void disk_close(BlockDriverState* bs) {
  Disk* disk = bs->opaque;
  QLIST_REMOVE(disk, next);
  bridge_detach(disk->bridge);
  stop_writing(disk);
  bridge_free(disk->bridge, disk->volume);
  g_free(disk->name);
  g_free(disk->nbd_uri);
}

// QEMU's programs often exit without closing their disks, as after a mistake in a later option.
static void seal_at_exit(void) {
  Disk* disk = NULL;
  QLIST_FOREACH(disk, &open_disks, next) {
    if (disk->is_writer && disk->opener == getpid()) bridge_begin_seal(disk->bridge, disk->volume);
  }
  const int64_t deadline = get_clock() + kExitLimitNs;
  QLIST_FOREACH(disk, &open_disks, next) bridge_finish_seal(disk->bridge, deadline);
}

static int disk_reopen_prepare(BDRVReopenState* state, BlockReopenQueue* queue, Error** errp) {
  Disk* disk = state->bs->opaque;
  if (disk->is_point && (state->flags & BDRV_O_RDWR)) {
    if (!(state->flags & BDRV_O_AUTO_RDONLY)) return refuse_to_write_point(disk, errp);
    state->flags &= ~BDRV_O_RDWR;
  }
  // Becoming the writer can fail, so it happens here; letting go waits for the commit.
  return wants_to_write(state->flags) ? set_writer(disk, true, errp) : 0;
}

static void disk_reopen_commit(BDRVReopenState* state) {
  if (!wants_to_write(state->flags)) stop_writing(state->bs->opaque);
}

static void disk_reopen_abort(BDRVReopenState* state) {
  if (!wants_to_write(state->bs->open_flags)) stop_writing(state->bs->opaque);
}

static int disk_inactivate(BlockDriverState* bs) {
  stop_writing(bs->opaque);
  return 0;
}

static void coroutine_fn disk_co_activate(BlockDriverState* bs, Error** errp) {
  if (!wants_to_write(bs->open_flags)) return;
  Error* error = NULL;
  // As at an open that is not a migration's.
  if (set_writer(bs->opaque, true, &error) == -EROFS && (bs->open_flags & BDRV_O_AUTO_RDONLY)) {
    error_free(error);
  } else {
    error_propagate(errp, error);
  }
}

static int coroutine_fn disk_co_create(BlockDriver* driver, const char* filename, QemuOpts* opts,
                                       Error** errp) {
  ERRP_GUARD();
  const char* name = name_in(filename, errp);
  if (name == NULL) return -EINVAL;
  const uint64_t size = qemu_opt_get_size_del(opts, BLOCK_OPT_SIZE, 0);
  // Other formats start with an empty file, and expect it to grow as they write.
  if (size == 0) {
    error_setg(errp, "an Ark volume holds a raw disk: use the format 'raw' and a size above 0");
    return -EINVAL;
  }
  const ark_client_options client = {.struct_size = sizeof client};
  Bridge* bridge = bridge_new(&client, errp);
  if (bridge == NULL) return -EIO;
  Request request;
  ark_create(bridge_begin(bridge, &request), name, size, bridge_on_done, &request);
  const int result = bridge_finish(&request, errp);
  bridge_free(bridge, NULL);
  if (result == -EEXIST) error_append_hint(errp, "To overwrite it, use 'qemu-img convert -n'.\n");
  return result;
}

static int disk_get_info(BlockDriverState* bs, BlockDriverInfo* info) {
  info->cluster_size = ARK_BLOCK_BYTES;
  return 0;
}

// Left empty, the name becomes "json:{...}" with the strong options.
static void disk_refresh_filename(BlockDriverState* bs) {
  const Disk* disk = bs->opaque;
  if (disk->nbd_uri != NULL) {
    pstrcpy(bs->exact_filename, sizeof bs->exact_filename, disk->nbd_uri);
  } else if (!disk->has_own_directory) {
    g_snprintf(bs->exact_filename, sizeof bs->exact_filename, PREFIX "%s", disk->name);
  }
}

static char* disk_dirname(BlockDriverState* bs, Error** errp) {
  error_setg(errp, "an Ark volume is in no directory, so names cannot be relative to it");
  return NULL;
}

static Bridge* bridge_of(BlockDriverState* bs) { return ((Disk*)bs->opaque)->bridge; }
static void disk_detach(BlockDriverState* bs) { bridge_detach(bridge_of(bs)); }
static void disk_plug(BlockDriverState* bs) { bridge_begin_batch(bridge_of(bs)); }
static void disk_unplug(BlockDriverState* bs) { bridge_end_batch(bridge_of(bs)); }

static const char* const kStrongOptions[] = {"volume", "dir", NULL};

static BlockDriver ark_driver = {
    .format_name = "ark",
    .protocol_name = "ark",
    .instance_size = sizeof(Disk),
    .strong_runtime_opts = kStrongOptions,
    .bdrv_parse_filename = disk_parse_filename,
    .bdrv_refresh_filename = disk_refresh_filename,
    .bdrv_dirname = disk_dirname,

    .COMPAT_OPEN = disk_open,
    .bdrv_close = disk_close,
    .bdrv_reopen_prepare = disk_reopen_prepare,
    .bdrv_reopen_commit = disk_reopen_commit,
    .bdrv_reopen_abort = disk_reopen_abort,
    .bdrv_inactivate = disk_inactivate,
    .bdrv_co_invalidate_cache = disk_co_activate,
    .bdrv_detach_aio_context = disk_detach,
    .bdrv_attach_aio_context = disk_attach,

    .create_opts = &create_options,
    .bdrv_co_create_opts = disk_co_create,
    // QEMU asks only about a volume that it has just created, and creating never reuses one.
    .bdrv_has_zero_init = bdrv_has_zero_init_1,

    .bdrv_co_preadv = disk_co_preadv,
    .bdrv_co_pwritev = disk_co_pwritev,
    .bdrv_co_pwrite_zeroes = disk_co_pwrite_zeroes,
    .bdrv_co_pdiscard = disk_co_pdiscard,
    .bdrv_co_block_status = disk_co_block_status,
    .bdrv_co_truncate = disk_co_truncate,
    .bdrv_refresh_limits = disk_refresh_limits,
    .COMPAT_GETLENGTH = disk_getlength,
    .COMPAT_GET_ALLOCATED = disk_get_allocated,
    .COMPAT_GET_INFO = disk_get_info,
};

static void log_to_qemu(int priority, const char* message) { warn_report("ark: %s", message); }

static void register_driver(void) {
  ark_set_logger(log_to_qemu);
  // A system emulator lists snapshots under its big lock whenever its disks are queried, and a
  // guest must never wait for a store.
  if (is_qemu_img()) add_snapshot_calls(&ark_driver);
  COMPAT_SET_BATCHING(&ark_driver, disk_plug, disk_unplug);
  bdrv_register(&ark_driver);
  dispatch_nbd_to(&ark_driver);
  // Registered this early, it runs after the handlers with which a program closes its disks itself.
  (void)atexit(seal_at_exit);
}

block_init(register_driver)
