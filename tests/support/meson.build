test_dep = declare_dependency(
  dependencies: [base_dep, dependency('gtest', main: true), dependency('gmock')],
)
