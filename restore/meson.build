restore_needs = [block_dep, json_dep, text_dep, dependency('libnbd'), dependency('zlib')]
restore_dep = declare_dependency(
  dependencies: restore_needs,
  link_with: static_library(
    'restore',
    'copy.cc',
    'file_io.cc',
    'image.cc',
    'qcow2.cc',
    'qcow2_truncation.cc',
    'salvage.cc',
    'subprocess.cc',
    dependencies: restore_needs,
  ),
)
