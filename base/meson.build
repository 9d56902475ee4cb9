base_needs = [
  dependency('boost', include_type: 'system'),
  dependency('fmt'),
  dependency('libisal'),
  dependency('threads'),
]
base_dep = declare_dependency(
  include_directories: root_include,
  dependencies: base_needs,
  link_with: static_library(
    'base',
    'buffer.cc',
    'clock.cc',
    'cpus.cc',
    'crc32c.cc',
    'epoll_reactor.cc',
    'log.cc',
    'loop.cc',
    'mailbox.cc',
    'reactor.cc',
    'recycler.cc',
    'result.cc',
    'spinner.cc',
    'tcp.cc',
    include_directories: root_include,
    dependencies: base_needs,
  ),
)

subdir('text')
subdir('flags')
subdir('metrics')
subdir('uring')

daemon_dep = declare_dependency(
  dependencies: metrics_dep,
  link_with: static_library(
    'daemon',
    'daemon.cc',
    'log_fields.cc',
    dependencies: [metrics_dep, dependency('spdlog')],
  ),
)
