point_dep = declare_dependency(dependencies: [block_dep, point_format_dep])
