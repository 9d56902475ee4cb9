test(
  'core',
  executable('core-test', 'loop_test.cc', dependencies: [test_dep, block_dep]),
  suite: 'unit',
)
