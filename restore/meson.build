restore_needs = [block_dep, json_dep, text_dep, dependency('libnbd'), dependency('zlib')]
# Loaded at run time.
restore_needs += dependency('libguestfs').partial_dependency(compile_args: true, includes: true)
restore_dep = declare_dependency(
  dependencies: restore_needs,
  link_with: static_library(
    'restore',
    'appliance.cc',
    'bisection.cc',
    'boot_watchdog.cc',
    'copy.cc',
    'file_io.cc',
    'guest_files.cc',
    'image.cc',
    'image_writer.cc',
    'overlay.cc',
    'qcow2.cc',
    'qcow2_truncation.cc',
    'salvage.cc',
    'qmp.cc',
    'subprocess.cc',
    dependencies: restore_needs,
  ),
)
