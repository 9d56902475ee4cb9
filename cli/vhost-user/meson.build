if have_vhost_user
  cli_sources += files('commands.cc')
  cli_needs += [daemon_dep, vhost_user_dep]
endif
