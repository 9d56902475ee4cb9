shared_module(
  'ark-nbdkit',
  'disk.cc',
  'door.cc',
  'plugin.cc',
  'writers.cc',
  name_prefix: '',
  dependencies: [claims_dep, grants_dep, libark_dep, metrics_dep, text_dep, dependency('nbdkit')],
  install: true,
  install_dir: get_option('libdir') / 'ark',
  install_rpath: '$ORIGIN/..',
)
