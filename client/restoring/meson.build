restoring_dep = declare_dependency(
  dependencies: [block_dep, point_dep],
  link_with: static_library(
    'restoring',
    'fill.cc',
    'fill_plan.cc',
    'parent.cc',
    'restoring_device.cc',
    'stored_parent.cc',
    dependencies: [block_dep, point_dep],
  ),
)
