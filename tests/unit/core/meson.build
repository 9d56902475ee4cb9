test(
  'core',
  executable(
    'core-test',
    'access_test.cc',
    'latency_guard_test.cc',
    'loop_test.cc',
    'spinner_test.cc',
    'wire_test.cc',
    dependencies: [test_dep, replication_dep],
  ),
  suite: 'unit',
)
