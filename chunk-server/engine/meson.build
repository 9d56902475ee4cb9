engine_dep = declare_dependency(
  dependencies: wire_dep,
  link_with: static_library(
    'engine',
    'allocator.cc',
    'committer.cc',
    'engine.cc',
    'journal.cc',
    'layout.cc',
    'record.cc',
    'recovery.cc',
    'shard_index.cc',
    dependencies: wire_dep,
  ),
)
