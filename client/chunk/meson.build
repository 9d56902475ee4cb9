chunk_client_dep = declare_dependency(
  dependencies: block_dep,
  link_with: static_library(
    'chunk-client',
    'chunk_backend.cc',
    'cluster_client.cc',
    'keyring.cc',
    'retry.cc',
    'volume_survey.cc',
    dependencies: block_dep,
  ),
)
