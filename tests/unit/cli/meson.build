test(
  'cli',
  executable(
    'cli-test',
    'command_line_test.cc',
    'copy_test.cc',
    'text_test.cc',
    'top_test.cc',
    dependencies: [test_dep, cli_frame_dep, daemon_dep],
  ),
  suite: 'unit',
)
