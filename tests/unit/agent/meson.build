test(
  'agent',
  executable(
    'agent-test',
    'idle_ticks_test.cc',
    'meter_test.cc',
    'ring_test.cc',
    dependencies: [test_dep, protector_dep],
  ),
  suite: 'unit',
)

history_sim = executable(
  'history-sim',
  '../../sim/history/auditor.cc',
  '../../sim/history/history_test.cc',
  '../../sim/history/sim_volume.cc',
  '../../sim/history/site.cc',
  '../../sim/world.cc',
  dependencies: [test_dep, history_dep, memory_folder_dep, protector_dep, store_dep, tee_dep],
)
test('history-sim', history_sim, suite: 'sim', timeout: 900)
test(
  'history-sim-soak',
  history_sim,
  args: '--gtest_filter=HistoryStorm.*',
  env: {'ARK_SEEDS': '40:160'},
  suite: 'long',
  timeout: 1800,
)
