history_load = executable('history-load', 'history_load.cc', dependencies: history_dep)
