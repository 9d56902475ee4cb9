test(
  'api',
  executable(
    'api-test',
    'api_test.cc',
    'fake_client.cc',
    include_directories: api_include,
    link_with: api_library,
    dependencies: [test_dep, block_dep],
  ),
  suite: 'unit',
)

executable('count-allocations', 'count_allocations.c', dependencies: libark_dep)
