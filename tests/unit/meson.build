foreach area : ['core', 'engine', 'manager', 'store', 'agent', 'cli', 'api', 'rdma', 'recovery', 'restoring', 'switch']
  subdir(area)
endforeach
if with_switch
  subdir('gray')
endif
