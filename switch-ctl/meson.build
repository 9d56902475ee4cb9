subdir('runtime')
subdir('rules')
subdir('rollout')
subdir('xds')
subdir('daemon')

install_subdir('p4', install_dir: get_option('datadir') / 'ark')
