subdir('programs')

# pytest finds the test files, so a new one needs no entry here. Debian's Python comes first because
# it is the one that has Debian's pytest.
python = find_program('/usr/bin/python3', 'python3')
marks_by_test = {'system': 'not long and not rados', 'system-long': 'long and not rados'}
if has_rados
  marks_by_test += {'system-rados': 'rados'}
endif
foreach name, marks : marks_by_test
  test(
    name,
    python,
    # The tests mostly wait, so three files at a time keep two cores busy.
    args: ['-m', 'pytest', '-v', '--durations=15', '-n', '3', '--dist=loadfile', '-m', marks, '.'] + [
      '--ignore=test_vhost_user.py',
    ],
    workdir: meson.current_source_dir(),
    env: {
      'ARK_BUILD_DIR': meson.project_build_root(),
      'PYTHONDONTWRITEBYTECODE': '1',
      'PYTHONUNBUFFERED': '1',
      # Meson sets this for unit tests. It would make every daemon and QEMU fill all that it frees.
      'MALLOC_PERTURB_': '0',
    },
    suite: name.endswith('long') ? 'long' : 'system',
    is_parallel: false,
    priority: -1,
    timeout: 3600,
    verbose: true,
  )
endforeach

if have_vhost_user
  test(
    'vhost-user',
    python,
    args: ['-m', 'pytest', '-v', 'test_vhost_user.py'],
    workdir: meson.current_source_dir(),
    env: {
      'ARK_BUILD_DIR': meson.project_build_root(),
      'PYTHONDONTWRITEBYTECODE': '1',
      'MALLOC_PERTURB_': '0',
    },
    suite: 'system',
    timeout: 900,
  )
endif
