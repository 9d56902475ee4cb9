manifest_pb = custom_target(
  input: 'manifest.proto',
  output: ['manifest.pb.cc', 'manifest.pb.h'],
  command: protoc_command,
)

# All of the logic, without gRPC: the daemon, the simulator and `ark --store-dir` share it.
store_needs = [store_messages_dep, wire_dep, dependency('libsodium')]
store_dep = declare_dependency(
  sources: manifest_pb[1],
  dependencies: store_needs,
  link_with: static_library(
    'store',
    'encryption.cc',
    'files.cc',
    'inheritance.cc',
    'keeps.cc',
    'mend.cc',
    'merge.cc',
    'orphans.cc',
    'point_server.cc',
    'readings.cc',
    'reconcile.cc',
    'retention.cc',
    'segment.cc',
    'shelf.cc',
    'store.cc',
    'store_folder.cc',
    'store_locks.cc',
    'stream_state.cc',
    'table.cc',
    'table_check.cc',
    'twin_file.cc',
    'view.cc',
    'volume_appends.cc',
    'volume_history.cc',
    manifest_pb,
    dependencies: store_needs,
  ),
)

ark_store = executable(
  'ark-store',
  'daemon.cc',
  'main.cc',
  'metrics.cc',
  'pacer.cc',
  'service.cc',
  dependencies: [store_dep, history_dep, daemon_dep, daemon_security_dep, flags_dep],
  install: true,
)
