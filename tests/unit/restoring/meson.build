test(
  'restoring',
  executable('restoring-test', 'restoring_test.cc', dependencies: [test_dep, restoring_dep]),
  suite: 'unit',
)
test(
  'inheritance',
  executable(
    'inheritance-test',
    'inheritance_test.cc',
    '../store/rig.cc',
    dependencies: [test_dep, store_dep, history_dep, point_dep, memory_folder_dep],
  ),
  suite: 'unit',
)
