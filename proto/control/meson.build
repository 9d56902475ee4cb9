access_pb = custom_target(
  input: 'access.proto',
  output: ['access.pb.cc', 'access.pb.h'],
  command: protoc_command,
)
rpc_needs = [json_dep, protobuf_dep, wire_dep]
rpc_dep = declare_dependency(
  sources: access_pb[1],
  dependencies: rpc_needs,
  link_with: static_library(
    'rpc',
    'audit_log.cc',
    'certificates.cc',
    'credential.cc',
    'enrolment.cc',
    'gatekeeper.cc',
    'roles.cc',
    'rpc.cc',
    'rpc_server.cc',
    access_pb,
    dependencies: [
      rpc_needs,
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
    'credential_keeper.cc',
    'manager_client.cc',
    'manager_link.cc',
    dependencies: [control_messages_dep, rpc_dep, dependency('nlohmann_json')],
  ),
)

daemon_security_dep = declare_dependency(
  dependencies: [control_dep, metrics_dep],
  link_with: static_library('daemon-security', 'daemon_security.cc', dependencies: [control_dep, metrics_dep]),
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
