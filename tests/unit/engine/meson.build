test(
  'engine',
  executable('engine-test', 'model_test.cc', dependencies: [test_dep, fakes_dep, engine_dep]),
  suite: 'unit',
)
