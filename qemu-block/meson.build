if get_option('qemu').disabled()
  subdir_done()
endif
cached = run_command(files('../tools/fetch-deps'), '--path', 'qemu', check: false)
if not get_option('qemu').require(cached.returncode() == 0, error_message: cached.stderr()).allowed()
  warning('Building without the QEMU driver. ' + cached.stderr().strip())
  subdir_done()
endif
qemu_headers = cached.stdout().strip()
qemu_version = import('fs').read(qemu_headers / 'VERSION').strip()

qemu_driver = shared_module(
  'ark-qemu-driver',
  'driver.c',
  'io.c',
  'bridge.c',
  'dispatch.c',
  'snapshots.c',
  name_prefix: '',
  include_directories: root_include,
  c_args: [
    '-isystem' + qemu_headers / 'generated',
    '-isystem' + qemu_headers / 'include',
    '-D_GNU_SOURCE',
    '-fno-strict-aliasing',
    '-fwrapv',
    # QEMU dictates the callbacks' parameters.
    '-Wno-unused-parameter',
  ],
  dependencies: [libark_dep, dependency('glib-2.0', include_type: 'system')],
  install: true,
  install_dir: get_option('libdir') / 'ark',
  install_rpath: '$ORIGIN/..',
)

qemu_loader = shared_module(
  'ark-qemu',
  'loader.c',
  name_prefix: '',
  c_args: ['-D_GNU_SOURCE', '-DARK_QEMU_VERSION="@0@"'.format(qemu_version)],
  link_depends: qemu_driver,
  install: true,
  install_dir: get_option('libdir') / 'ark',
)

executable(
  'ark-emulator',
  'emulator.c',
  c_args: [
    '-D_GNU_SOURCE',
    '-DARK_QEMU_PROGRAM="qemu-system-@0@"'.format(host_machine.cpu_family()),
  ],
  link_depends: qemu_loader,
  install: true,
  install_dir: get_option('libdir') / 'ark',
)
