cli_sources += files('repair.cc', 'topology.cc')
cli_needs += admin_messages_dep
