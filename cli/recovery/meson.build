cli_sources += files('bisect.cc', 'foreground.cc', 'local_disk.cc')
