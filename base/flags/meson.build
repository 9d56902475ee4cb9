manual_dep = declare_dependency(
  dependencies: base_dep,
  link_with: static_library('manual', 'completion.cc', 'man_page.cc', dependencies: base_dep),
)

flags_needs = [manual_dep, text_dep, dependency('CLI11')]
flags_dep = declare_dependency(
  dependencies: flags_needs,
  link_with: static_library(
    'flags',
    'config_file.cc',
    'daemon_flags.cc',
    'toml_file.cc',
    dependencies: [flags_needs, dependency('tomlplusplus')],
  ),
)
