# Point descriptors alone: libark links this.
point_format_dep = declare_dependency(
  dependencies: base_dep,
  link_with: static_library('point-format', 'point.cc', dependencies: base_dep),
)

batch_needs = [base_dep, dependency('libzstd')]
batch_dep = declare_dependency(
  dependencies: batch_needs,
  link_with: static_library('batch', 'batch.cc', dependencies: batch_needs),
)

store_pb = custom_target(
  input: 'store.proto',
  output: ['store.pb.cc', 'store.pb.h'],
  command: protoc_command,
)
# The messages without gRPC, for the store's logic.
store_messages_needs = [batch_dep, point_format_dep, protobuf_dep, text_dep]
store_messages_dep = declare_dependency(
  sources: store_pb[1],
  dependencies: store_messages_needs,
  link_with: static_library(
    'store-messages',
    'messages.cc',
    'policy.cc',
    store_pb,
    dependencies: store_messages_needs,
  ),
)

history_needs = [store_messages_dep, control_dep]
history_dep = declare_dependency(
  dependencies: history_needs,
  link_with: static_library(
    'history',
    'cluster_history.cc',
    'copies.cc',
    'history.cc',
    'keeping.cc',
    'parents.cc',
    'roster.cc',
    'store_client.cc',
    'survey.cc',
    dependencies: history_needs,
  ),
)
