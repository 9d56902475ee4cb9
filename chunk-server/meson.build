subdir('engine')
subdir('replication')
subdir('daemon')
