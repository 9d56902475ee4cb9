claims_dep = declare_dependency(
  dependencies: base_dep,
  link_with: static_library('claims', 'claims.cc', dependencies: base_dep),
)
