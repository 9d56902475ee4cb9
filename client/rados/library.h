#pragma once

// librados, loaded when it is first needed. It brings threads and OpenSSL with it, which a QEMU on
// the chunk servers must not get.

#include <rados/librados.h>

#include <string_view>

#include "base/result.h"

namespace ark::ceph {

// clang-format off
#define ARK_RADOS_FUNCTIONS(X)                                                                     \
  X(aio_cancel) X(aio_create_completion2) X(aio_get_return_value) X(aio_read_op_operate)           \
  X(aio_release) X(aio_write_op_operate) X(break_lock) X(buffer_free) X(cluster_fsid) X(conf_get)  \
  X(conf_read_file) X(conf_set) X(connect) X(create2) X(create_read_op) X(create_write_op)         \
  X(getxattrs_end) X(getxattrs_next) X(ioctx_create2) X(ioctx_destroy) X(ioctx_get_pool_name)      \
  X(ioctx_set_namespace) X(list_lockers) X(mon_command) X(pool_lookup) X(read_op_getxattrs)        \
  X(read_op_read) X(release_read_op) X(release_write_op) X(shutdown) X(wait_for_latest_osdmap)     \
  X(write_op_cmpxattr) X(write_op_create) X(write_op_exec) X(write_op_remove) X(write_op_setxattr) \
  X(write_op_write) X(write_op_zero)
// clang-format on

struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define ARK_RADOS_MEMBER(name) decltype(&rados_##name) name = nullptr;
  ARK_RADOS_FUNCTIONS(ARK_RADOS_MEMBER)
#undef ARK_RADOS_MEMBER
};

// On any thread. A failure is not remembered, so installing the library needs no restart.
Status LoadRados();
// Once that has succeeded.
const Library& Rados();

// From one of the library's negative results.
Error RadosError(int result, std::string_view what);

}  // namespace ark::ceph
