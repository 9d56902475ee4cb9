cli_sources += files(
  'bisect.cc',
  'dry_run.cc',
  'files.cc',
  'foreground.cc',
  'instant.cc',
  'jobs.cc',
  'local_disk.cc',
)
