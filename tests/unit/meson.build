foreach area : ['core', 'engine', 'manager', 'store', 'agent', 'cli', 'api', 'rdma', 'recovery', 'restoring']
  subdir(area)
endforeach
if with_switch
  subdir('switch')
  subdir('gray')
endif
