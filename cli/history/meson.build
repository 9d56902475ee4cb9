cli_sources += files(
  'against_live.cc',
  'groups.cc',
  'policy.cc',
  'snapshots.cc',
  'store_admin.cc',
  'store_folders.cc',
  'stores.cc',
)
cli_needs += store_dep
