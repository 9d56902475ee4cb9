# The history's logic, which the simulator runs too.
protector_needs = [agent_control_dep, batch_dep, block_dep]
protector_dep = declare_dependency(
  dependencies: protector_needs,
  link_with: static_library(
    'protector',
    'history/catch_up.cc',
    'history/feed.cc',
    'history/intake.cc',
    'history/lane_batches.cc',
    'history/protector.cc',
    'history/shared_reads.cc',
    'history/source.cc',
    'history/store_stream.cc',
    'history/wall_clock.cc',
    'idle_ticks.cc',
    dependencies: protector_needs,
  ),
)

agent_pb = custom_target(
  input: 'agent.proto',
  output: ['agent.pb.cc', 'agent.pb.h'],
  command: protoc_command,
)
agent_messages_dep = declare_dependency(
  sources: agent_pb[1],
  dependencies: protobuf_dep,
  link_with: static_library('agent-messages', agent_pb, dependencies: [base_dep, protobuf_dep]),
)

ark_agent = executable(
  'ark-agent',
  'activity.cc',
  'agent.cc',
  'external_pools.cc',
  'fill_crew.cc',
  'filler.cc',
  'catalog_requests.cc',
  'gate.cc',
  'grant_table.cc',
  'host.cc',
  'local_volume.cc',
  'main.cc',
  'parents.cc',
  'socket_server.cc',
  'tickets.cc',
  'writer_locks.cc',
  dependencies: [agent_messages_dep, backends_dep, claims_dep, control_dep, daemon_dep, daemon_security_dep, grants_dep, history_dep, protector_dep, rdma_dep, restoring_dep, flags_dep],
  install: true,
)
