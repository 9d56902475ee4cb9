# Only tools/fuzz builds these, in a folder of its own. Elsewhere they are declared for the linter.
fuzzer_dep = declare_dependency(
  link_whole: static_library('fuzzer', 'fuzzer.cc', dependencies: base_dep, build_by_default: false),
  link_args: '-fsanitize=fuzzer',
)

# Where a whole library would add little but time to compile, its files are named instead.
foreach name, parts : {
  'device': [['../../chunk-server/daemon/label.cc'], [engine_dep, fakes_dep]],
  'ring': [
    [
      '../../agent/history/feed.cc',
      '../../agent/history/intake.cc',
      '../../agent/history/lane_batches.cc',
    ],
    [agent_control_dep, batch_dep],
  ],
  'store': [[], [memory_folder_dep, store_dep]],
  'text': [['../../proto/history/policy.cc'], [point_format_dep, text_dep]],
  'wire': [[], [agent_control_dep, engine_dep, fakes_dep, replication_dep]],
}
  executable(
    name + '-fuzzer',
    name + '_fuzzer.cc',
    parts[0],
    dependencies: [fuzzer_dep, parts[1]],
    build_by_default: false,
  )
endforeach
