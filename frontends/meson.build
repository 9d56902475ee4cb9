subdir('fio')
