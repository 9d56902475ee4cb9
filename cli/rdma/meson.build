cli_sources += files('commands.cc', 'transports.cc')
cli_needs += rdma_dep
