tuning_dep = declare_dependency(
  dependencies: text_dep,
  link_with: static_library('tuning', 'tuning.cc', dependencies: text_dep),
)

device_dep = declare_dependency(
  dependencies: [engine_dep, text_dep, uring_dep],
  link_with: static_library(
    'device',
    'device.cc',
    'label.cc',
    'padding_disk.cc',
    dependencies: [engine_dep, text_dep, uring_dep],
  ),
)

ark_chunk = executable(
  'ark-chunk',
  'daemon.cc',
  'main.cc',
  'metrics.cc',
  'server_thread.cc',
  dependencies: [control_dep, daemon_dep, daemon_security_dep, device_dep, rdma_dep, replication_dep, tuning_dep, flags_dep],
  install: true,
)
