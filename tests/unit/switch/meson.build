test(
  'switch',
  executable('switch-test', 'entries_test.cc', dependencies: [test_dep, switch_entries_dep]),
  suite: 'unit',
)
