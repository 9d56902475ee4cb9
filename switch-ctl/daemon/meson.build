ark_switch = executable(
  'ark-switch',
  'api.cc',
  'bird.cc',
  'health.cc',
  'main.cc',
  'metrics.cc',
  'probes.cc',
  'programmer.cc',
  'sidecar.cc',
  dependencies: [daemon_dep, daemon_security_dep, etcd_dep, flags_dep, switch_runtime_dep, xds_dep],
  install: true,
)
