# Only the header is needed: the library is loaded when a pool in Ceph is first used.
has_rados = cpp.has_header('rados/librados.h', required: get_option('rados'))
rados_sources = files('format.cc')
if has_rados
  rados_sources += files(
    'connection.cc',
    'courier.cc',
    'fence.cc',
    'library.cc',
    'monitors.cc',
    'objects.cc',
    'placement.cc',
    'rados_backend.cc',
    'rados_device.cc',
    'shard_editor.cc',
    'space.cc',
  )
else
  rados_sources += files('absent.cc')
endif
rados_needs = [block_dep, json_dep, dependency('threads'), dependency('dl')]
rados_dep = declare_dependency(
  dependencies: rados_needs,
  link_with: static_library('ark-rados', rados_sources, dependencies: rados_needs),
)
