test(
  'gray',
  executable(
    'gray-test',
    'rollout_test.cc',
    'rules_test.cc',
    dependencies: [test_dep, gray_rollout_dep, fake_etcd_dep],
  ),
  suite: 'unit',
)
