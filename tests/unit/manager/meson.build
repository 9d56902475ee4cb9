test(
  'manager',
  executable(
    'manager-test',
    'control_test.cc',
    'credential_test.cc',
    'failover_test.cc',
    'limits_test.cc',
    'maintenance_test.cc',
    'map_rules_test.cc',
    'volumes_test.cc',
    dependencies: [test_dep, manager_core_dep, control_dep, fake_etcd_dep],
  ),
  suite: 'unit',
)
