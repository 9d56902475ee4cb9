test(
  'recovery',
  executable(
    'recovery-test',
    'bisection_test.cc',
    'extraction_test.cc',
    dependencies: [test_dep, restore_dep],
  ),
  suite: 'unit',
)
