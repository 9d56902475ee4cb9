gray_pb = custom_target(input: 'gray.proto', output: ['gray.pb.cc', 'gray.pb.h'], command: protoc_command)
gray_rules_needs = [flags_dep, protobuf_dep, switch_tables_dep]
gray_rules_dep = declare_dependency(
  sources: gray_pb[1],
  dependencies: gray_rules_needs,
  link_with: static_library(
    'gray-rules',
    'check.cc',
    'notation.cc',
    'rules_file.cc',
    'selection.cc',
    gray_pb,
    dependencies: [gray_rules_needs, dependency('tomlplusplus')],
  ),
)
