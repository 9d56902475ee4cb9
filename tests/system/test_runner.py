"""The test suite's own set-up."""

import subprocess
import sys
from pathlib import Path

OFF_THE_MAIN_THREAD = """
import concurrent.futures, sys, pytest
with concurrent.futures.ThreadPoolExecutor() as pool:
    sys.exit(pool.submit(pytest.main, ["--collect-only", "-q", "."]).result())
"""


def test_the_suite_starts_off_the_main_thread_as_an_xdist_worker_may():
    done = subprocess.run([sys.executable, "-c", OFF_THE_MAIN_THREAD], cwd=Path(__file__).parent,
                          capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_runner.py" in done.stdout
