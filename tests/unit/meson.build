foreach area : ['core', 'engine', 'manager', 'store', 'agent', 'cli', 'api']
  subdir(area)
endforeach
