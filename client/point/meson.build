point_needs = [block_dep, point_format_dep]
point_dep = declare_dependency(
  dependencies: point_needs,
  link_with: static_library('point', 'point_device.cc', dependencies: point_needs),
)
