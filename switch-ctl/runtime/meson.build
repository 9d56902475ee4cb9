# Without gRPC, for whatever only plans or explains.
switch_tables_dep = declare_dependency(
  dependencies: base_dep,
  link_with: static_library('switch-tables', 'tables.cc', dependencies: base_dep),
)

# The plan's logic is apart from gRPC and protobuf, for its unit tests.
switch_entries_dep = declare_dependency(
  dependencies: switch_tables_dep,
  link_with: static_library('switch-entries', 'entries.cc', dependencies: base_dep),
)

p4runtime_pb = custom_target(
  input: 'p4runtime.proto',
  output: ['p4runtime.pb.cc', 'p4runtime.pb.h'],
  command: protoc_command,
)
switch_runtime_dep = declare_dependency(
  dependencies: switch_entries_dep,
  link_with: static_library(
    'switch-runtime',
    'channel.cc',
    'election.cc',
    'program.cc',
    'reconciler.cc',
    p4runtime_pb,
    dependencies: [
      wire_dep,
      protobuf_dep,
      dependency('absl_synchronization', include_type: 'system'),
      dependency('grpc++', include_type: 'system'),
      dependency('threads'),
    ],
  ),
)
