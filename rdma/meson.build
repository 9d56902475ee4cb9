# Only their headers: the libraries are loaded when a host is set up for RDMA.
rdma_headers = []
has_rdma = true
foreach name : ['libibverbs', 'librdmacm']
  found = dependency(name, required: get_option('rdma'), include_type: 'system')
  has_rdma = has_rdma and found.found()
  rdma_headers += found.partial_dependency(compile_args: true, includes: true)
endforeach

rdma_dep = declare_dependency(
  dependencies: wire_dep,
  link_with: static_library(
    'rdma',
    'failing_network.cc',
    'setting.cc',
    has_rdma ? ['events.cc', 'library.cc', 'network.cc', 'queue_pair.cc', 'stream.cc'] : 'left_out.cc',
    dependencies: [wire_dep, rdma_headers],
  ),
)
