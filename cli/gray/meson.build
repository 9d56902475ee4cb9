cli_sources += files('commands.cc', 'manager_route.cc', 'sidecars.cc', 'views.cc')
cli_needs += [gray_rules_dep, xds_messages_dep]
