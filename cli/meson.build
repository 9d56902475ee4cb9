cli_frame_dep = declare_dependency(
  dependencies: [json_dep, text_dep],
  link_with: static_library(
    'cli-frame',
    'command.cc',
    'command_line.cc',
    'terminal.cc',
    dependencies: [json_dep, text_dep, dependency('CLI11')],
  ),
)

# Command families register themselves, so they are linked as objects and not from a library.
cli_sources = files('main.cc')
cli_needs = [cli_frame_dep]
subdir('history')
subdir('operations')
subdir('snapshots')
