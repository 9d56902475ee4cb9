xds_pb = custom_target(input: 'xds.proto', output: ['xds.pb.cc', 'xds.pb.h'], command: protoc_command)
xds_messages_dep = declare_dependency(
  sources: xds_pb[1],
  dependencies: protobuf_dep,
  link_with: static_library('xds-messages', xds_pb, dependencies: [base_dep, protobuf_dep]),
)

xds_needs = [gray_rollout_dep, rpc_dep, xds_messages_dep]
xds_dep = declare_dependency(
  dependencies: xds_needs,
  link_with: static_library('xds', 'resources.cc', 'server.cc', dependencies: xds_needs),
)
