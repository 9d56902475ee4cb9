subdir('fio')
subdir('nbdkit')
subdir('vhost-user')
subdir('ublk')
