libvirt_hooks_needs = [
  agent_control_dep,
  control_dep,
  history_dep,
  libark_dep,
  text_dep,
  dependency('glib-2.0', include_type: 'system'),
  dependency('libvirt', include_type: 'system'),
  dependency('libxml-2.0', include_type: 'system'),
  dependency('zlib'),
]
libvirt_hooks_dep = declare_dependency(
  dependencies: libvirt_hooks_needs,
  link_with: static_library(
    'libvirt-hooks',
    'cluster.cc',
    'domain_xml.cc',
    'hook.cc',
    'hypervisor.cc',
    'keeper.cc',
    'ledger.cc',
    'listener.cc',
    'moment.cc',
    'record.cc',
    'state.cc',
    'xml.cc',
    dependencies: libvirt_hooks_needs,
  ),
)
