conformance = static_library('conformance', 'conformance_test.cc', dependencies: [test_dep, block_dep])

test(
  'conformance-chunk',
  executable(
    'conformance-chunk',
    'chunk_rig.cc',
    objects: cluster_sim.extract_objects(
      'cluster.cc',
      'control.cc',
      'disk_model.cc',
      'fake_network.cc',
      'guest.cc',
      'node.cc',
      'world.cc',
    ),
    link_whole: conformance,
    dependencies: [test_dep, fakes_dep, fake_etcd_dep, chunk_client_dep, engine_dep, manager_core_dep, replication_dep],
  ),
  suite: 'sim',
  timeout: 300,
)

test(
  'rados-format',
  executable('rados-format-test', 'rados_format_test.cc', dependencies: [test_dep, rados_dep]),
  suite: 'unit',
)
# The system tests run it, since it needs a Ceph.
if has_rados
  executable('conformance-rados', 'rados_rig.cc', link_whole: conformance, dependencies: [test_dep, rados_dep])
endif
