# The programs describe themselves, so their manual pages and sample files cannot go stale.

datadir = get_option('datadir')
first_manager = '127.0.0.1:7400'
# With the options that the packaged file sets. Together they make a cluster of one host.
daemons = {
  'agent': [ark_agent, ['--manager', first_manager, '--dir', '/var/lib/ark', '--data', '/var/lib/ark/agent']],
  'chunk': [ark_chunk, ['--manager', first_manager]],
  'manager': [ark_manager, ['--etcd', '127.0.0.1:2379', '--listen', first_manager, '--data', '/var/lib/ark-manager']],
  'nbd': [ark_nbd, ['--dir', '/var/lib/ark']],
  'store': [ark_store, ['--manager', first_manager, '--data', '/var/lib/ark-store']],
}
units = ['agent', 'chunk@', 'libvirt', 'manager', 'nbd', 'store']
if with_switch
  daemons += {'switch': [ark_switch, ['--etcd', '127.0.0.1:2379', '--listen', '127.0.0.1:7410', '--data', '/var/lib/ark-switch']]}
  units += 'switch'
endif
if has_ublk
  daemons += {'ublk': [ark_ublk, ['--dir', '/var/lib/ark']]}
  units += 'ublk@'
endif

programs = {'ark': [ark_cli, '1']}
foreach role, daemon : daemons
  programs += {'ark-' + role: [daemon[0], '8']}
  custom_target(
    output: role + '.toml',
    command: [daemon[0], daemon[1], '--print-config'],
    capture: true,
    install: true,
    install_dir: datadir / 'ark' / 'config',
  )
endforeach

foreach name, program : programs
  custom_target(
    output: name + '.' + program[1],
    command: [program[0], '--manual'],
    capture: true,
    install: true,
    install_dir: get_option('mandir') / 'man' + program[1],
  )
  foreach shell, place : {
    'bash': [name + '.bash', 'bash-completion/completions'],
    'fish': [name + '.fish', 'fish/vendor_completions.d'],
    'zsh': ['_' + name, 'zsh/site-functions'],
  }
    configure_file(
      input: 'completions' / shell + '.in',
      output: place[0],
      configuration: {'PROGRAM': name, 'FUNCTION': name.underscorify()},
      install_dir: datadir / place[1],
    )
  endforeach
endforeach

# Only the Debian packages install these, since they name its paths.
hardening = import('fs').read('systemd/hardening.conf').strip()
foreach unit : units
  configure_file(
    input: 'systemd/ark-' + unit + '.service.in',
    output: '@BASENAME@',
    configuration: {'HARDENING': hardening},
  )
endforeach

subdir('monitoring')
