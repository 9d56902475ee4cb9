# The data path alone: libark links this, and so neither gRPC nor protobuf.
wire_needs = [base_dep, dependency('gnutls')]
wire_dep = declare_dependency(
  dependencies: wire_needs,
  link_with: static_library(
    'wire',
    'access/credentials.cc',
    'access/porter.cc',
    'access/ticket.cc',
    'access/tls_stream.cc',
    'access/visitor.cc',
    'admission.cc',
    'blocks.cc',
    'caller.cc',
    'channel.cc',
    'cluster_map.cc',
    'dialer.cc',
    'survey.cc',
    'transport_use.cc',
    dependencies: wire_needs,
  ),
)

protoc = find_program('protoc')
protobuf_dep = dependency('protobuf', include_type: 'system')
# For a custom_target whose input is one .proto file and whose outputs are its .pb.cc and .pb.h.
protoc_command = [
  protoc,
  '--proto_path=@SOURCE_ROOT@',
  '--cpp_out=@BUILD_ROOT@',
  '@INPUT@',
]

subdir('control')
subdir('history')
subdir('agent')
