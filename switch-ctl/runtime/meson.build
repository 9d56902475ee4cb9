# Without gRPC, for whatever only plans or explains.
switch_tables_dep = declare_dependency(
  dependencies: base_dep,
  link_with: static_library('switch-tables', 'tables.cc', dependencies: base_dep),
)
