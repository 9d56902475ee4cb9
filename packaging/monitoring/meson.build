# Copied into the build folder too, where an uninstalled `ark metrics` finds them.
foreach file : ['ark.rules.yml', 'ark.dashboard.json']
  import('fs').copyfile(
    file,
    install: true,
    install_dir: get_option('datadir') / 'ark' / 'monitoring',
  )
endforeach
