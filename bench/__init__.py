"""The benchmark behind tools/bench. Its method is in docs/benchmark.md."""
