if has_ublk
  cli_sources += files('commands.cc')
  cli_needs += ublk_dep
endif
