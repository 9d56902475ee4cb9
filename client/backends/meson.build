backends_needs = [chunk_client_dep, rados_dep]
backends_dep = declare_dependency(
  dependencies: backends_needs,
  link_with: static_library('backends', 'backends.cc', dependencies: backends_needs),
)
