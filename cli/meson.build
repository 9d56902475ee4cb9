cli_frame_needs = [agent_control_dep, control_dep, history_dep, json_dep, manual_dep, restore_dep, text_dep]
cli_frame_dep = declare_dependency(
  dependencies: cli_frame_needs,
  link_with: [
    static_library(
      'cli-frame',
      'command.cc',
      'command_line.cc',
      'terminal.cc',
      dependencies: [json_dep, text_dep, dependency('CLI11')],
    ),
    static_library(
      'cli-parts',
      'local/daemon.cc',
      'local/installation.cc',
      'local/layout.cc',
      'local/membership.cc',
      'local/own_authority.cc',
      'local/supervisor.cc',
      'timeline_view.cc',
      'top_view.cc',
      cpp_args: '-DARK_LIBDIR="@0@"'.format(get_option('libdir')),
      dependencies: cli_frame_needs,
    ),
  ],
)

# Command families register themselves, so they are linked as objects and not from a library.
cli_sources = files(
  'grants.cc',
  'images.cc',
  'local/exec.cc',
  'local/gateway.cc',
  'local/up.cc',
  'main.cc',
  'metrics.cc',
  'restore.cc',
  'session.cc',
  'status.cc',
  'timeline.cc',
  'top.cc',
  'volumes.cc',
)
cli_needs = [agent_messages_dep, claims_dep, cli_frame_dep, client_dep, grants_dep, tuning_dep]
subdir('history')
subdir('libvirt')
subdir('map')
subdir('operations')
subdir('rdma')
subdir('recovery')
subdir('security')
subdir('snapshots')
if with_switch
  subdir('gray')
endif
subdir('vhost-user')

ark_cli = executable('ark', cli_sources, dependencies: cli_needs, install: true)
ark_nbd = executable('ark-nbd', 'local/nbd_main.cc', dependencies: [cli_frame_dep, flags_dep], install: true)
