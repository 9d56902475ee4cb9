test(
  'api',
  executable(
    'api-test',
    'api_test.cc',
    'fake_client.cc',
    'transmit_test.cc',
    include_directories: api_include,
    link_with: api_library,
    dependencies: [test_dep, block_dep, transmit_dep],
  ),
  suite: 'unit',
)
