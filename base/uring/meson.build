uring_dep = declare_dependency(
  dependencies: base_dep,
  link_with: static_library(
    'uring-io',
    'device_file.cc',
    'uring_disk.cc',
    'uring_reactor.cc',
    dependencies: [base_dep, dependency('liburing', version: '>= 2.3')],
  ),
)
