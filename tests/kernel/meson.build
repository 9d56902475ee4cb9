# What needs a newer kernel than Debian 12's. The files share one guest and its cluster, since
# those take longer to start than the tests to run.
parts = ['nvme']
if has_ublk
  parts += 'ublk'
endif
if has_rdma
  parts += 'rdma'
  executable('rdma-caller', 'rdma_caller.cc', dependencies: rdma_dep)
endif
test_files = []
foreach part : parts
  test_files += 'test_' + part + '.py'
endforeach

test(
  'guest-' + '-'.join(parts),
  python,
  args: ['-m', 'pytest', '-v', '--durations=10', test_files],
  workdir: meson.current_source_dir(),
  env: {
    'ARK_BUILD_DIR': meson.project_build_root(),
    'PYTHONDONTWRITEBYTECODE': '1',
    'PYTHONUNBUFFERED': '1',
    'MALLOC_PERTURB_': '0',
  },
  suite: 'system',
  # It is long and keeps one core busy, so the others run beside it.
  priority: 1,
  timeout: 3600,
)
