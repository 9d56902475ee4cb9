# The logic alone, without gRPC or a switch.
gray_rollout_dep = declare_dependency(
  dependencies: gray_rules_dep,
  link_with: static_library(
    'gray-rollout',
    'compile.cc',
    'explain.cc',
    'judge.cc',
    'plan.cc',
    'steps.cc',
    'store.cc',
    'view.cc',
    dependencies: gray_rules_dep,
  ),
)
