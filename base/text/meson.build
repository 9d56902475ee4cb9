text_needs = [base_dep, cpp.find_library('cctz', has_headers: 'cctz/time_zone.h')]
text_dep = declare_dependency(
  dependencies: text_needs,
  link_with: static_library(
    'text',
    'names.cc',
    'quantities.cc',
    'stamp_scanner.cc',
    'times.cc',
    dependencies: text_needs,
  ),
)

json_dep = declare_dependency(
  dependencies: base_dep,
  link_with: static_library(
    'json',
    'json.cc',
    dependencies: [base_dep, dependency('nlohmann_json')],
  ),
)
