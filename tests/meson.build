subdir('support')
subdir('unit')
subdir('sim')
subdir('system')
