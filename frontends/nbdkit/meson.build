shared_module(
  'ark-nbdkit',
  'disk.cc',
  'plugin.cc',
  'writers.cc',
  name_prefix: '',
  dependencies: [claims_dep, libark_dep, metrics_dep, text_dep, dependency('nbdkit')],
  install: true,
  install_dir: get_option('libdir') / 'ark',
  install_rpath: '$ORIGIN/..',
)
