"""Import these into a test module, which then has a host of its own."""

import shutil
import tempfile
from pathlib import Path

import pytest

from virt.guests import build_linux
from virt.host import Host


@pytest.fixture(scope="module")
def site():
    """A list of hosts. The first runs a cluster, and all can read its folder."""
    folder = Path(tempfile.mkdtemp(prefix="ark-test-"))
    folder.chmod(0o755)
    hosts = []
    try:
        build_linux(folder)
        hosts.append(Host(folder, "first"))
        hosts[0].cluster.up()
        hosts[0].cluster.ark("libvirt", "setup")
        hosts[0].start_libvirtd()
        yield hosts
    finally:
        for each in reversed(hosts):
            each.close()
        shutil.rmtree(folder)


@pytest.fixture
def host(site):
    """The first host. Domains that a test leaves running are stopped."""
    yield site[0]
    for each in site:
        print(each.logs())
        each.cluster.end_children()
        each.destroy_domains()
