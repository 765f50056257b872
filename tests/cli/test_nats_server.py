"""Finding a nats-server, or fetching one."""

import hashlib
import io
import tarfile
from functools import partial

import pytest

from evomesh.cli.local import nats_server as module
from evomesh.cli.local.nats_server import find_nats_server, from_release
from evomesh.core.errors import Unavailable
from tests.support.web import website

TARGETS = ("linux-amd64", "linux-arm64", "darwin-amd64", "darwin-arm64")


@pytest.fixture
def bare_machine(nats_server, tmp_path, monkeypatch):
    """No nats-server, no apt and an empty cache."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(scope="module")
def archive(nats_server):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as files:
        files.add(nats_server.resolve(), "nats-server-any/nats-server")
    return packed.getvalue()


def release(archive, checksum):
    sums = "".join(f"{checksum}  nats-server-{module._VERSION}-{target}.tar.gz\n" for target in TARGETS).encode()
    return website(lambda request: (200, {}, sums if request.path.endswith("SHA256SUMS") else archive))


@pytest.mark.parametrize("pin", [False, True])
def test_the_makers_release_is_checked_and_cached(bare_machine, archive, monkeypatch, pin):
    digest = hashlib.sha256(archive).hexdigest()
    said = []
    with release(archive, "0" if pin else digest) as url:
        pinned = dict.fromkeys(TARGETS if pin else (), digest)
        monkeypatch.setattr(module, "from_release", partial(from_release, release=url, pinned=pinned))
        found = find_nats_server(said.append)
    assert len(said) == 2
    assert find_nats_server(said.append) == found
    assert len(said) == 2


@pytest.mark.parametrize("pin", [False, True])
def test_a_wrong_checksum_ends_in_advice_and_nothing_cached(bare_machine, archive, monkeypatch, tmp_path, pin):
    with release(archive, hashlib.sha256(archive).hexdigest() if pin else "0") as url:
        pinned = dict.fromkeys(TARGETS if pin else (), "0")
        monkeypatch.setattr(module, "from_release", partial(from_release, release=url, pinned=pinned))
        with pytest.raises(Unavailable, match=r"does not match its checksum.*brew install nats-server"):
            find_nats_server(print)
    assert list((tmp_path / "cache" / "evomesh").iterdir()) == []


def test_a_server_on_the_path_comes_first(bare_machine, nats_server, tmp_path):
    (tmp_path / "nats-server").symlink_to(nats_server)
    assert find_nats_server(pytest.fail) == tmp_path / "nats-server"
