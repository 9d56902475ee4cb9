cli_sources += files('policy.cc', 'snapshots.cc', 'store_folders.cc', 'stores.cc')
cli_needs += store_dep
