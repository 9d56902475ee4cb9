// SPDX-License-Identifier: GPL-2.0-or-later

// NBD dispatch. libvirt and -blockdev know a fixed list of protocols, so an Ark disk is given to
// them as an export of the gateway. This takes such a node over as QEMU opens it, and leaves every
// other NBD node to the real driver.

#include "qemu-block/disk.h"

#define EXPORT_PREFIX "ark/"

static BlockDriver* native;
static int (*open_nbd)(BlockDriverState* bs, QDict* options, int flags, Error** errp);

// The cluster's folder if `socket` is its gateway's, which need not be running; otherwise NULL.
static char* cluster_of(const char* socket) {
  g_autofree char* name = g_path_get_basename(socket);
  g_autofree char* given = g_path_get_dirname(socket);
  // Absolute, since QEMU changes its folder when it daemonizes.
  g_autofree char* folder = realpath(given, NULL);
  if (folder == NULL) return NULL;
  g_autofree char* agent = g_build_filename(folder, "agent.sock", NULL);
  const bool is_ours = strcmp(name, "nbd.sock") == 0 && g_file_test(agent, G_FILE_TEST_EXISTS);
  return is_ours ? g_steal_pointer(&folder) : NULL;
}

static int open_either(BlockDriverState* bs, QDict* options, int flags, Error** errp) {
  const char* name = qdict_get_try_str(options, "export");
  const char* socket = qdict_get_try_str(options, "server.path");
  const char* volume = NULL;
  g_autofree char* folder = NULL;
  if (name != NULL && socket != NULL && strstart(name, EXPORT_PREFIX, &volume)) {
    folder = cluster_of(socket);
  }
  if (folder == NULL) return open_nbd(bs, options, flags, errp);

  // Overlays record this as their backing file, and it opens with or without the driver.
  g_autofree char* escaped_name = g_uri_escape_string(name, "/@:", false);
  g_autofree char* escaped_socket = g_uri_escape_string(socket, "/", false);
  QDict* ours = qdict_new();
  // "VOLUME?tenure=N" and "VOLUME?resume=N" carry those two options of the driver.
  g_auto(GStrv) parts = g_strsplit(volume, "?", 2);
  const char* number = NULL;
  if (parts[0] != NULL && parts[1] != NULL && strstart(parts[1], "tenure=", &number)) {
    qdict_put_str(ours, "tenure", number);
  } else if (parts[0] != NULL && parts[1] != NULL && strstart(parts[1], "resume=", &number)) {
    qdict_put_str(ours, "tenure", number);
    qdict_put_str(ours, "resume", "on");
  }
  qdict_put_str(ours, "volume", number != NULL ? parts[0] : volume);
  qdict_put_str(ours, "dir", folder);
  // QEMU refuses options that a driver has left, and these only concern a connection.
  static const char* const nbd_options[] = {"export", "server.type", "server.path",
                                            "reconnect-delay", "open-timeout"};
  for (size_t i = 0; i < ARRAY_SIZE(nbd_options); i++) qdict_del(options, nbd_options[i]);

  g_free(bs->opaque);
  bs->opaque = g_new0(Disk, 1);
  bs->drv = native;
  const int result = native->COMPAT_OPEN(bs, ours, flags, errp);
  qobject_unref(ours);
  if (result == 0) {
    Disk* disk = bs->opaque;
    disk->nbd_uri = g_strdup_printf("nbd+unix:///%s?socket=%s", escaped_name, escaped_socket);
  }
  return result;
}

static void wrap_nbd(void) {
  BlockDriver* nbd = bdrv_find_format("nbd");
  if (nbd == NULL) return;
  open_nbd = nbd->COMPAT_OPEN;
  nbd->COMPAT_OPEN = open_either;
}

void dispatch_nbd_to(BlockDriver* driver) {
  native = driver;
  // A preloaded library registers before QEMU's own drivers. This goes to the end of their list.
  register_module_init(wrap_nbd, MODULE_INIT_BLOCK);
}
