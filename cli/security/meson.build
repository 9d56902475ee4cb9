cli_sources += files('audit.cc', 'credentials.cc', 'issuing.cc', 'join.cc', 'store_administrator.cc')
