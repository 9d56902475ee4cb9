"""Fixtures for the system tests. ARK_SEED=N repeats a random test with another seed."""

import os
import random
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import pytest

from harness import Cluster

# Those that exist now, for their logs.
_clusters = []


def pytest_configure():
    # A runner's timeout unwinds the fixtures like Ctrl-C, so that no daemon outlives the tests.
    # xdist now and then runs a worker off its main thread, where Python takes no handler.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if report.failed:
        for each in _clusters:
            report.sections.append((f"logs of {each.dir}", each.logs()))


def _folder():
    folder = Path(tempfile.mkdtemp(prefix="ark-test-"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def _factory():
    made = []
    for folder in _folder():

        def make(name=None, **options):
            made.append(Cluster(folder / (name or f"cluster{len(made)}"), **options))
            _clusters.append(made[-1])
            return made[-1]

        yield make
        for each in made:
            each.destroy()
            _clusters.remove(each)


@pytest.fixture
def scratch():
    """A folder that is removed after the test, unlike tmp_path: images are large."""
    yield from _folder()


@pytest.fixture
def make_cluster():
    """Makes clusters that are not up yet, and destroys them after the test."""
    yield from _factory()


@pytest.fixture
def cluster(make_cluster):
    """A running cluster of the test's own, to be harmed at will."""
    own = make_cluster()
    own.up()
    return own


@pytest.fixture(scope="session")
def _common_cluster():
    for make in _factory():
        common = make()
        common.up("--device-size", "1G")
        yield common


@pytest.fixture
def shared(_common_cluster):
    """A running cluster that costs nothing to start. Use new_name(), leave its daemons be, and
    assume nothing of it as a whole: any other test may have been there before."""
    yield _common_cluster
    _common_cluster.end_children()


@pytest.fixture
def rng(request):
    seed = os.environ.get("ARK_SEED", "1")
    print(f"ARK_SEED={seed}")
    return random.Random(f"{request.node.name} {seed}")
