test(
  'store',
  executable(
    'store-test',
    'damage_test.cc',
    'encryption_test.cc',
    'format_test.cc',
    'history_test.cc',
    'keeps_test.cc',
    'limits_test.cc',
    'point_test.cc',
    'retention_test.cc',
    'rig.cc',
    'upkeep_test.cc',
    dependencies: [test_dep, store_dep, history_dep, point_dep, memory_folder_dep],
  ),
  suite: 'unit',
)
