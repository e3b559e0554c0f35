"""The lock on a run's folder in an object store, where any request may arrive late."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import pytest

from benchmarks.harness.proxy import CUT
from tests.support.command import wait_until
from tests.support.samples import click_config
from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.pruner import THREADS, Pruner
from trainer.core.errors import RunError, UserError
from trainer.io import lock

MANIFEST = "checkpoints/step-000000000002/manifest.json"


@pytest.fixture
def folder(store, tmp_path):
    with patch.multiple(lock, RENEW_SECONDS=0.05, LEASE_SECONDS=0.3):
        yield store[0] / tmp_path.name


class Delay:
    """Holds back the first holder's renewals and the chosen requests, as a bad network would."""

    def __init__(self, proxy, folder, chosen=lambda request: False):
        self.holder = bytes(folder.read("lock")).decode()
        self.held = []
        self.chosen = chosen
        self._over = threading.Event()
        proxy.before = self._hold
        wait_until(lambda: self.held)  # a renewal, so no other is on its way

    def _hold(self, request):
        is_renewal = request.method == "PUT" and f"{self.holder}-alive" in request.path
        if is_renewal or self.chosen(request):
            self.held.append(request)
            self._over.wait()

    def end(self):
        self._over.set()
        wait_until(lambda: all(request.status for request in self.held))


def test_a_live_lease_refuses_a_second_run_and_a_released_one_is_free_at_once(folder):
    with patch.object(lock, "LEASE_SECONDS", 3600):
        with lock.locked(folder) as first:
            with pytest.raises(UserError, match="another run is using"), lock.locked(folder):
                pass
            first.confirm()
        with lock.locked(folder) as second:
            second.write("file", b"of the second")
    assert folder.names() == ["file", "lock"]


def test_the_lock_of_a_killed_run_of_the_last_release_is_taken_over(folder):
    folder.write("lock", b"%s 1767000000.000000" % (b"a" * 32))
    with lock.locked(folder) as lease:
        lease.confirm()


def test_a_late_renewal_and_release_leave_the_successors_lease_alone(folder, proxy):
    with ExitStack() as first_run:
        first = first_run.enter_context(lock.locked(folder))
        delay = Delay(proxy, folder)
        with lock.locked(folder) as second:
            delay.end()
            with pytest.raises(RunError, match="taken over"):
                first.write(MANIFEST, b"stale")
            first_run.close()
            second.confirm()
    assert folder.sizes().keys() == {"lock"}


@pytest.mark.parametrize("successor_commits", [True, False])
def test_a_commit_that_arrives_after_a_takeover_has_no_effect(folder, proxy, successor_commits):
    """The first run has confirmed its lease, and only its very last request is late."""
    with lock.locked(folder) as first, ThreadPoolExecutor(1) as pool:
        delay = Delay(proxy, folder, lambda request: request.path.endswith(MANIFEST))
        commit = pool.submit(first.write, MANIFEST, b"stale")
        wait_until(lambda: any(request.path.endswith(MANIFEST) for request in delay.held))
        delay.chosen = lambda request: delay.holder in request.headers.get("x-amz-copy-source", "")
        with lock.locked(folder) as second:
            if successor_commits:
                second.write(MANIFEST, b"the successor's")
            delay.end()
            with pytest.raises(RunError, match="taken over"):
                commit.result()
    if successor_commits:
        assert folder.read(MANIFEST) == b"the successor's"
    else:
        assert not folder.has(MANIFEST)


def test_a_run_that_has_lost_its_lease_prunes_nothing(folder, proxy):
    """To it, the successor's files look like those of a save that was cut short."""
    names = {f"step-000000000002/0000aaaa-0-rows{n}.safetensors" for n in range(THREADS + 1)}
    checkpoints = folder / "checkpoints"
    with lock.locked(folder) as first:
        config = click_config("unused").checkpoint
        pruner = Pruner(Catalog(checkpoints, pytest.fail), config, first.confirm, pytest.fail)
        delay = Delay(proxy, folder)
        with lock.locked(folder), pruner:
            delay.end()
            for name in names:
                checkpoints.write(name, b"rows")
            pruner.prune(is_saving=False)
            with pytest.raises(RunError, match="taken over"):
                pruner.finish()
    assert checkpoints.sizes().keys() == names


def test_the_lease_survives_an_outage_longer_than_its_term(folder, proxy):
    with lock.locked(folder) as lease, ThreadPoolExecutor(1) as pool:
        proxy.status = 503
        commit = pool.submit(lease.write, MANIFEST, b"at last")
        wait_until(lambda: sum(request.status == 503 for request in proxy.requests) > 12)
        assert not commit.done()
        proxy.status = None
        commit.result()
    assert folder.sizes().keys() == {"lock", MANIFEST}


def test_an_upload_whose_reply_is_lost_is_not_left_behind(folder, proxy):
    def is_upload(request):
        completes = request.method == "POST" and "uploadId" in request.query
        return completes and "holder" in request.path and "alive" not in request.path

    def cut_first_upload(request):
        first = next(filter(is_upload, proxy.requests), None)
        return CUT if is_upload(request) and request.path == first.path else None

    with lock.locked(folder) as lease:
        proxy.requests.clear()
        proxy.before = cut_first_upload
        lease.write("file", b"at the second attempt")
    assert len({request.path for request in proxy.requests if is_upload(request)}) == 2
    assert folder.names() == ["file", "lock"]


def test_pruning_gives_up_on_the_other_files_once_one_has_waited_out_an_outage(folder, proxy):
    checkpoints, warnings = replace(folder / "checkpoints", patience=0), []
    for number in range(3 * THREADS):
        checkpoints.write(f"step-000000000002/0000aaaa-0-rows{number}.safetensors", b"rows")
    proxy.before = lambda request: 503 if request.method == "DELETE" else None
    catalog, config = Catalog(checkpoints, pytest.fail), click_config("unused").checkpoint
    with Pruner(catalog, config, lambda: None, warnings.append) as pruner:
        pruner.prune(is_saving=False)
        pruner.finish()
    assert len({request.path for request in proxy.requests if request.status == 503}) <= THREADS
    (warning,) = warnings
    assert warning.startswith("Old checkpoints stay")
