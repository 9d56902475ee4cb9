metrics_needs = [json_dep, dependency('gnutls'), dependency('prometheus-cpp-pull', include_type: 'system')]
metrics_dep = declare_dependency(
  dependencies: metrics_needs,
  link_with: static_library('metrics', 'metrics.cc', 'process.cc', 'tls_port.cc', dependencies: metrics_needs),
)
