test(
  'rdma-formats',
  executable('rdma-test', 'format_test.cc', dependencies: [test_dep, rdma_dep]),
  suite: 'unit',
)
