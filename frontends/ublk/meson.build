has_ublk = cpp.has_header_symbol(
  'linux/ublk_cmd.h',
  'UBLK_F_USER_RECOVERY_REISSUE',
  required: get_option('ublk'),
)
if not has_ublk
  subdir_done()
endif

ublk_needs = [json_dep, dependency('liburing')]
ublk_dep = declare_dependency(
  dependencies: ublk_needs,
  link_with: static_library('ublk', 'driver.cc', 'mappings.cc', dependencies: ublk_needs),
)
ark_ublk = executable(
  'ark-ublk',
  'main.cc',
  'server.cc',
  dependencies: [daemon_dep, flags_dep, libark_dep, ublk_dep],
  install: true,
  install_rpath: '$ORIGIN/../' + get_option('libdir'),
)
