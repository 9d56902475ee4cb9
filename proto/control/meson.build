rpc_dep = declare_dependency(
  dependencies: [base_dep, protobuf_dep],
  link_with: static_library(
    'rpc',
    'roles.cc',
    'rpc.cc',
    dependencies: [
      base_dep,
      protobuf_dep,
      dependency('absl_synchronization', include_type: 'system'),
      dependency('grpc++', include_type: 'system'),
    ],
  ),
)

manager_pb = custom_target(
  input: 'manager.proto',
  output: ['manager.pb.cc', 'manager.pb.h'],
  command: protoc_command,
)
# The messages without gRPC, for the manager's logic in the simulator.
control_messages_dep = declare_dependency(
  sources: manager_pb[1],
  dependencies: [wire_dep, protobuf_dep],
  link_with: static_library('control-messages', manager_pb, dependencies: [base_dep, protobuf_dep]),
)

control_dep = declare_dependency(
  dependencies: [control_messages_dep, rpc_dep],
  link_with: static_library(
    'control',
    'manager_client.cc',
    'manager_link.cc',
    dependencies: [control_messages_dep, rpc_dep, dependency('nlohmann_json')],
  ),
)

admin_pb = custom_target(
  input: 'admin.proto',
  output: ['admin.pb.cc', 'admin.pb.h'],
  command: protoc_command,
)
admin_messages_dep = declare_dependency(
  sources: admin_pb[1],
  dependencies: control_messages_dep,
  link_with: static_library('admin-messages', admin_pb, dependencies: [base_dep, protobuf_dep]),
)

etcd_pb = custom_target(
  input: 'etcd.proto',
  output: ['etcd.pb.cc', 'etcd.pb.h'],
  command: protoc_command,
)
etcd_dep = declare_dependency(
  dependencies: [admin_messages_dep, rpc_dep],
  link_with: static_library('etcd', 'etcd_store.cc', etcd_pb, dependencies: [admin_messages_dep, rpc_dep]),
)
