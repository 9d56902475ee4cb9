subdir('fio')
subdir('nbdkit')
