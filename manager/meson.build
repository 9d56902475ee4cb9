# The logic alone, which the simulator links too.
manager_core_needs = [admin_messages_dep, text_dep]
manager_core_dep = declare_dependency(
  dependencies: manager_core_needs,
  link_with: static_library(
    'manager-core',
    'bounds.cc',
    'device_facts.cc',
    'external_pools.cc',
    'inventory.cc',
    'leader.cc',
    'maintenance.cc',
    'manager.cc',
    'membership.cc',
    'placement.cc',
    'records.cc',
    'server_health.cc',
    'status.cc',
    'stores.cc',
    'topology.cc',
    'upkeep.cc',
    'volumes.cc',
    dependencies: manager_core_needs,
  ),
)

ark_manager = executable(
  'ark-manager',
  'daemon/authority.cc',
  'daemon/front.cc',
  'daemon/main.cc',
  'daemon/metrics.cc',
  'daemon/permissions.cc',
  'daemon/service.cc',
  dependencies: [manager_core_dep, control_dep, etcd_dep, daemon_dep, daemon_security_dep, flags_dep],
  install: true,
)
