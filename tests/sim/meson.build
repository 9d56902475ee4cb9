cluster_sim = executable(
  'cluster-sim',
  'cluster.cc',
  'cluster_test.cc',
  'control.cc',
  'disk_model.cc',
  'fake_network.cc',
  'guest.cc',
  'node.cc',
  'restore_test.cc',
  'storm.cc',
  'storm_test.cc',
  'world.cc',
  dependencies: [
    test_dep,
    fakes_dep,
    fake_etcd_dep,
    chunk_client_dep,
    engine_dep,
    manager_core_dep,
    memory_folder_dep,
    replication_dep,
    restoring_dep,
    store_dep,
  ],
)
test('cluster-sim', cluster_sim, suite: 'sim', timeout: 900)
test(
  'cluster-sim-soak',
  cluster_sim,
  args: '--gtest_filter=Storm.Every*',
  env: {'ARK_SEEDS': '500:1000'},
  suite: 'long',
  timeout: 1800,
)
test(
  'cluster-sim-mutants',
  find_program('/usr/bin/python3', 'python3'),
  args: [files('mutants.py'), meson.project_build_root()],
  depends: cluster_sim,
  suite: 'long',
  timeout: 900,
)
