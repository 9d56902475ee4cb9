project(
  'ark',
  'c',
  'cpp',
  version: '0.1.0',
  license: ['MIT', 'GPL-2.0-or-later'],
  meson_version: '>= 1.0',
  default_options: [
    'cpp_std=c++20',
    'c_std=gnu11',
    'warning_level=2',
    'werror=true',
    'buildtype=debugoptimized',
    'libdir=lib',
    # libark and the QEMU driver are linked from the static libraries below.
    'b_staticpic=true',
  ],
)

cpp = meson.get_compiler('cpp')
add_project_arguments(
  '-DARK_VERSION="@0@"'.format(meson.project_version()),
  '-fvisibility=hidden',
  # Designated initialisers leave fields at their defaults on purpose.
  '-Wno-missing-field-initializers',
  language: ['c', 'cpp'],
)
# Only GCC defines it unasked, and the recycler stands aside by it.
if cpp.get_id() == 'clang' and get_option('b_sanitize').contains('address')
  add_project_arguments('-D__SANITIZE_ADDRESS__', language: 'cpp')
endif
# Every file is included by its path from here, generated ones too.
root_include = include_directories('.')

# In the order of the imports.
subdir('base')
subdir('proto')
subdir('rdma')
subdir('chunk-server')
subdir('client')
subdir('manager')
subdir('ark-store')
subdir('agent')
subdir('restore')
subdir('qemu-block')
subdir('frontends')
subdir('libvirt-hooks')
with_switch = get_option('switch').allowed()
if with_switch
  subdir('switch-ctl')
endif
subdir('cli')
subdir('packaging')
if get_option('tests')
  subdir('tests')
  subdir('bench')
endif
