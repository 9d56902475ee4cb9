tee_dep = declare_dependency(
  dependencies: [agent_control_dep, block_dep],
  link_with: static_library('tee', 'tee.cc', dependencies: [agent_control_dep, block_dep]),
)

attach_needs = [backends_dep, point_dep, rdma_dep, restoring_dep, tee_dep, text_dep]
client_dep = declare_dependency(
  dependencies: attach_needs,
  link_with: static_library('attach', 'awaited.cc', 'client.cc', 'restored.cc', 'writer.cc', dependencies: attach_needs),
)
