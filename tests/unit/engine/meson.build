test(
  'engine',
  executable(
    'engine-test',
    'device_test.cc',
    'engine_test.cc',
    'format_test.cc',
    'heap.cc',
    'memory_test.cc',
    'model_test.cc',
    'uring_test.cc',
    dependencies: [test_dep, fakes_dep, device_dep, tuning_dep],
    link_args: '-Wl,--wrap=_Znwm,--wrap=_Znam,--wrap=aligned_alloc',
  ),
  suite: 'unit',
  timeout: 300,
)

executable('engine-bench', 'engine_bench.cc', dependencies: [fakes_dep, device_dep])
