cli_sources += files(
  'doctor/cluster.cc',
  'doctor/command.cc',
  'doctor/credentials.cc',
  'doctor/device.cc',
  'doctor/host.cc',
  'doctor/software.cc',
  'maintenance.cc',
  'pools.cc',
  'repair.cc',
  'topology.cc',
)
cli_needs += [admin_messages_dep, uring_dep]
