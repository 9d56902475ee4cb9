api_include = include_directories('.')
# Apart from the client, so that the unit tests can put a fake one beneath it.
api_library = static_library(
  'api',
  'api.cc',
  'dispatcher.cc',
  'scatter.cc',
  include_directories: api_include,
  dependencies: [block_dep, transmit_dep],
)

libark = shared_library(
  'ark',
  link_whole: api_library,
  dependencies: [client_dep, transmit_dep],
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'libark.map',
  link_depends: 'libark.map',
  version: '1.0.0',
  install: true,
)
libark_dep = declare_dependency(include_directories: api_include, link_with: libark)
install_headers('ark/ark.h', subdir: 'ark')

import('pkgconfig').generate(
  name: 'ark',
  description: 'Ark volumes and their history',
  # By name: given the target, Meson would make users install our private dependencies' headers.
  libraries: ['-L${libdir}', '-lark'],
)

executable('example', 'example.c', dependencies: libark_dep)
