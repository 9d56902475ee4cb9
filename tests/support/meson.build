test_dep = declare_dependency(
  dependencies: [base_dep, dependency('gtest', main: true), dependency('gmock')],
)

fakes_dep = declare_dependency(
  dependencies: base_dep,
  link_with: static_library('fakes', '../sim/fake_disk.cc', dependencies: base_dep),
)

fake_etcd_dep = declare_dependency(
  dependencies: base_dep,
  link_with: static_library('fake-etcd', '../sim/fake_etcd.cc', dependencies: base_dep),
)

memory_folder_dep = declare_dependency(
  dependencies: base_dep,
  link_with: static_library('memory-folder', '../sim/memory_folder.cc', dependencies: base_dep),
)
