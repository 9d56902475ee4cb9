# It needs nothing to build, but runs qemu-storage-daemon with the driver.
have_vhost_user = get_option('vhost-user').require(
  is_variable('qemu_driver'),
  error_message: 'vhost-user-blk needs the QEMU driver',
).allowed()
if not have_vhost_user
  subdir_done()
endif

vhost_user_needs = [claims_dep, grants_dep, point_format_dep, restore_dep]
vhost_user_dep = declare_dependency(
  dependencies: vhost_user_needs,
  link_with: static_library(
    'vhost-user',
    'backend.cc',
    'relay.cc',
    'server.cc',
    dependencies: vhost_user_needs,
  ),
)
