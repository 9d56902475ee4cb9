test(
  'restoring',
  executable('restoring-test', 'restoring_test.cc', dependencies: [test_dep, restoring_dep]),
  suite: 'unit',
)
