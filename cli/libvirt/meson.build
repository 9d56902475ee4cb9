cli_sources += files('commands.cc', 'forward.cc')

executable(
  'ark-libvirt',
  '../main.cc',
  'commands.cc',
  'disks.cc',
  'handlers.cc',
  'restore.cc',
  'setup.cc',
  'snapshot.cc',
  cpp_args: '-DARK_CPU_FAMILY="@0@"'.format(host_machine.cpu_family()),
  dependencies: [cli_frame_dep, client_dep, daemon_dep, libvirt_hooks_dep],
  install: true,
  install_rpath: '$ORIGIN/../' + get_option('libdir'),
)
