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

history_dep = declare_dependency(dependencies: [batch_dep, point_format_dep])
