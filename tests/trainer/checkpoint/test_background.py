"""Training goes on while a snapshot is written, within the buffer and the spare memory."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.support.runs import committed, plan_for, save, saves_in, start_at, state_of
from tests.support.samples import PIPELINES, click_config, keyed, load_splits, tiered
from trainer.checkpoint.coordinator import SaveOrder
from trainer.checkpoint.manifest import Progress
from trainer.checkpoint.spare_memory import SpareMemory
from trainer.checkpoint.staging import StagingBuffer
from trainer.checkpoint.tensor_file import read_file
from trainer.core import stalls
from trainer.core.errors import RunError
from trainer.embeddings.tables.dirty import DirtyLevel, ToPublish
from trainer.io.folder import Folder
from trainer.runtime.comm import Communicator
from trainer.training.trainer import Trainer

SMALL_BUFFER = 2**18
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
WIDE = {name: {"dim": 600} for name in ("user", "item", "tag", "flag")}
KINDS = {
    "replicas, fp16 and semi_sync": tiered(
        "device",
        sharding=["table_wise", "data_parallel"],
        tables=WIDE | {"user": {"dim": 600, "precision": "fp16"}},
        train=PIPELINES["semi_sync"],
        optimizer={"sparse": {"name": "rowwise_adagrad", "lr": 0.01}},
    ),
    "keyed": keyed("device", tables=WIDE, optimizer={"sparse": {"name": "adagrad", "lr": 0.01}}),
    "caches": tiered("host", "disk", tables=WIDE),
}


@pytest.fixture(autouse=True)
def no_margin(monkeypatch):
    """A CPU's spare memory is RAM, of which this machine may have little free."""
    monkeypatch.setattr("trainer.checkpoint.spare_memory.MARGIN_SHARE", 0)


class SlowFolder(Folder):
    """Takes no file until it is told to."""

    def __init__(self, location):
        super().__init__(location)
        vars(self).update(opened=threading.Event())

    def write(self, name, data):
        assert self.opened.wait(60)
        super().write(name, data)


@pytest.fixture(params=DEVICES)
def parts(request, spread_file):
    """A full save has about 1 MB."""
    device = torch.device(request.param)
    changes = tiered("device", "host", "disk", tables={"user": {"dim": 1000}, "item": {"dim": 600}})
    config = click_config(spread_file, **changes, model={"cross_layers": 1, "cross_rank": 2})
    return config, plan_for(config, 1, device.type), load_splits(config), Communicator(device)


def begin_slowly(trainer, saves):
    order = saves.begin(Progress(step=trainer.step), [trainer.save_sizes()])
    return replace(order, folder=SlowFolder(order.folder.location))


def assert_restores(root, parts, step):
    reference, restored = Trainer(*parts), Trainer(*parts, start=start_at(committed(root)[-1]))
    list(reference.train(step))
    assert torch.equal(state_of(restored), state_of(reference))


def contents(folder, written):
    """Return a snapshot's dense tensors, and its rows by id, however they were cut into files."""
    chunks = defaultdict(list)
    for chunk in written.chunks:
        if chunk.kind != "texts":
            chunks[chunk.table, chunk.kind].append(read_file(folder, chunk))
    found = {"dense": read_file(folder, written.others["dense"])}
    for key, files in chunks.items():
        order = torch.cat([file["ids"] for file in files]).argsort()
        found[key] = {name: torch.cat([file[name] for file in files])[order] for name in files[0]}
    return found


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_snapshots_beyond_the_buffer_wait_on_the_device_and_hold_their_own_step(
    tmp_path, spread_file, monkeypatch, kind, device
):
    """No file is written until training has ended. Each has a twin that is written at once."""
    monkeypatch.setattr("trainer.embeddings.storage.table_group.LEAST_GROWTH", 1)
    comm = Communicator(torch.device(device))
    config = click_config(spread_file, **KINDS[kind], model={"cross_layers": 1, "cross_rank": 2})
    plan = plan_for(config, 1, comm.device.type)
    # A GPU's host and disk tables have most rows in RAM, and those wait in the buffer.
    buffer = 2**24 if plan.caches and device != "cpu" else SMALL_BUFFER
    plan = replace(plan, buffers=(buffer,), spare=(2**24,))
    trainer = Trainer(config, plan, load_splits(config), comm)
    in_ram = StagingBuffer(2**22, comm.device, SpareMemory(0, comm.device))
    prompt, slow = Folder(tmp_path / "prompt"), SlowFolder(tmp_path / "slow")
    expected, waiting = [], []
    for step, since in [(14, DirtyLevel.IN_FULL), (16, ToPublish.ALL), (24, DirtyLevel.IN_DELTA)]:
        list(trainer.train(step))
        with patch.object(trainer, "_staging", in_ram):
            twin = trainer.snapshot(SaveOrder(prompt, since.name, since))
        expected.append(contents(prompt, twin.written()))
        waiting.append(trainer.snapshot(SaveOrder(slow, since.name, since)))
    trainer.rescore()
    list(trainer.train(34))
    assert not (tmp_path / "slow").exists()
    slow.opened.set()
    written = [snapshot.written() for snapshot in waiting]
    assert sum(chunk.bytes for part in written for chunk in part.chunks) > 2 * SMALL_BUFFER
    torch.testing.assert_close([contents(slow, x) for x in written], expected, atol=0, rtol=0)


def test_a_snapshot_beyond_the_buffer_and_the_spare_memory_waits_for_room(tmp_path, parts):
    config, plan, *others = parts
    small = replace(plan, buffers=(SMALL_BUFFER,), spare=(SMALL_BUFFER,))
    trainer = Trainer(config, small, *others)
    saves = saves_in(tmp_path, config)
    list(trainer.train(50))
    with ThreadPoolExecutor(1) as pool:
        snapshot = pool.submit(trainer.snapshot, order := begin_slowly(trainer, saves))
        finished_early, _ = wait([snapshot], timeout=1)
        stalled = stalls.longest_wait()
        order.folder.opened.set()
    assert not finished_early
    (layer,) = saves.commit([snapshot.result().written()]).layers
    assert stalled > stalls.longest_wait() == 0
    assert sum(chunk.bytes for chunk in layer) > 3 * SMALL_BUFFER
    assert max(chunk.bytes for chunk in layer) <= SMALL_BUFFER / 4
    assert_restores(tmp_path, parts, 50)


def test_a_save_that_fails_names_its_file_and_leaves_the_last_checkpoint(tmp_path, parts):
    trainer, saves = Trainer(*parts), saves_in(tmp_path, parts[0])
    list(trainer.train(3))
    save(trainer, saves)
    list(trainer.train(4))
    (tmp_path / "step-000000000004").touch()
    with pytest.raises(RunError, match=r"cannot write the checkpoint file .*04/.*: File exists"):
        save(trainer, saves)
    assert_restores(tmp_path, parts, 3)
