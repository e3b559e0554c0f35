"""Training goes on while a snapshot is written, within the buffer."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest
import torch

from tests.support.runs import committed, plan_for, save, saves_in, start_at, state_of
from tests.support.samples import click_config, load_splits, tiered
from trainer.checkpoint.manifest import Progress
from trainer.core import stalls
from trainer.core.errors import RunError
from trainer.io.folder import Folder
from trainer.runtime.comm import Communicator
from trainer.training.trainer import Trainer

SMALL_BUFFER = 2**18


class SlowFolder(Folder):
    """Takes no file until it is told to."""

    def __init__(self, location):
        super().__init__(location)
        vars(self).update(opened=threading.Event())

    def write(self, name, data):
        assert self.opened.wait(60)
        super().write(name, data)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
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


def test_training_that_goes_on_changes_nothing_in_a_snapshot(tmp_path, parts):
    trainer, saves = Trainer(*parts), saves_in(tmp_path, parts[0])
    list(trainer.train(30))
    snapshot = trainer.snapshot(order := begin_slowly(trainer, saves))
    list(trainer.train(50))
    assert list(tmp_path.iterdir()) == []
    order.folder.opened.set()
    saves.commit([snapshot.written()])
    assert_restores(tmp_path, parts, 30)


def test_a_snapshot_beyond_the_buffer_waits_for_room(tmp_path, parts):
    config, plan, *others = parts
    trainer = Trainer(config, replace(plan, buffers=(SMALL_BUFFER,)), *others)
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
