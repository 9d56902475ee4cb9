executable('load', 'load.c', c_args: '-D_GNU_SOURCE', dependencies: libark_dep)
shared_module('counter', 'counter.c', name_prefix: '', c_args: '-D_GNU_SOURCE')

executable(
  'queues',
  'queues.c',
  'model/qemu.c',
  meson.project_source_root() / 'qemu-block/bridge.c',
  include_directories: [include_directories('model'), root_include],
  c_args: ['-D_GNU_SOURCE', '-Wno-unused-parameter'],
  dependencies: [libark_dep, dependency('glib-2.0', include_type: 'system'), dependency('threads')],
)

if with_switch
  executable(
    'reconcile',
    'reconcile.cc',
    dependencies: [switch_runtime_dep, dependency('nlohmann_json')],
  )
endif
