restoring_dep = declare_dependency(
  dependencies: block_dep,
  link_with: static_library(
    'restoring',
    'fill.cc',
    'parent.cc',
    'restoring_device.cc',
    dependencies: block_dep,
  ),
)
