# The ring, the meter and the agent's socket. libark links this, and so neither gRPC nor protobuf.
agent_control_dep = declare_dependency(
  dependencies: [base_dep, text_dep],
  link_with: static_library(
    'agent-control',
    'history_control.cc',
    'meter.cc',
    'ring.cc',
    'socket.cc',
    dependencies: [base_dep, text_dep],
  ),
)

grants_dep = declare_dependency(
  dependencies: [agent_control_dep, json_dep],
  link_with: static_library('grants', 'grants.cc', dependencies: [agent_control_dep, json_dep]),
)
