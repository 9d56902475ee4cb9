if get_option('fio').disabled()
  subdir_done()
endif
cached = run_command(files('../../tools/fetch-deps'), '--path', 'fio', check: false)
if not get_option('fio').require(cached.returncode() == 0, error_message: cached.stderr()).allowed()
  warning('Building without the fio engine. ' + cached.stderr().strip())
  subdir_done()
endif
fio_headers = cached.stdout().strip()
fio_version = import('fs').read(fio_headers / 'VERSION').strip()

fio_engine = shared_module(
  'ark-fio',
  'engine.c',
  name_prefix: '',
  c_args: [
    '-isystem' + fio_headers / 'include',
    '-D_GNU_SOURCE',
    '-DARK_FIO_VERSION="@0@"'.format(fio_version),
    # fio dictates the callbacks' parameters.
    '-Wno-unused-parameter',
  ],
  # fio keeps the engine in its list after dlclose().
  link_args: '-Wl,-z,nodelete',
  dependencies: libark_dep,
  install: true,
  install_dir: get_option('libdir') / 'ark',
  install_rpath: '$ORIGIN/..',
)
