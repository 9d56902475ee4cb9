transmit_dep = declare_dependency(
  dependencies: base_dep,
  link_with: static_library('transmit', 'threaded_network.cc', 'transmitter.cc', dependencies: base_dep),
)
