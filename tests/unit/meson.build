foreach area : ['core', 'engine', 'manager', 'store', 'agent', 'cli', 'api', 'restoring']
  subdir(area)
endforeach
