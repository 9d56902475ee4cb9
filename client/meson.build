block_dep = declare_dependency(
  dependencies: wire_dep,
  link_with: static_library('block', 'block_device.cc', dependencies: wire_dep),
)

subdir('chunk')
subdir('rados')
subdir('backends')
subdir('claims')
subdir('point')
subdir('restoring')
subdir('attach')
subdir('transmit')
subdir('api')
