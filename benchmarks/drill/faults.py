"""Each kind of fault: a function that brings it about, proves that, and says where it struck.

A function is called while the run is paused, unless its `FaultKind` `needs_restart`. It may return
before the run has recovered.
"""

import io
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.drill import stream, traps
from benchmarks.drill.checks import DrillError, Failure, manifests
from benchmarks.drill.run import RESTART, DrillRun, is_alive
from benchmarks.drill.scenarios import WORKERS
from benchmarks.drill.traps import Moment, Strike, Trap
from benchmarks.harness import command
from benchmarks.harness.proxy import CUT, DROP, Fault, Request
from benchmarks.serving.days import deliver
from trainer.checkpoint.manifest import Manifest
from trainer.io import run_files
from trainer.io.folder import Folder
from trainer.publishing.index import INDEX, Kind, folder_name

TRAP_SAVES = 16  # in which a trap's moment must come
NO_SPACE = "No space left on device"


class Missed(Exception):
    """A fault has not found its moment, or nothing has met it. It is not counted."""


def kill_at(moment: Moment, victim: str, run: DrillRun, rng: Random) -> str:
    """Have the driver or a worker kill itself, and check that the files are as it has said."""
    restarted = run.watch(RESTART)
    saves = 1 if moment in (Moment.RESTORE, Moment.GRAPH) else TRAP_SAVES
    with _sprung(run, moment, rng, saves=saves) as strike:
        assert run.driver
        is_victim = (strike.pid == run.driver.pid) == (victim == "driver")
        run.wait("the victim's end", lambda: not is_alive(strike.pid))
    is_there = all(map(Path.exists, strike.present)) and not any(map(Path.exists, strike.absent))
    if not (is_victim and is_there):
        raise DrillError(Failure.UNPROVEN, str(strike))
    if victim == "driver":
        run.await_exit(-signal.SIGKILL)
    else:
        _await_restart(run, restarted)
    return strike.where


def kill_worker(run: DrillRun, rng: Random, number: int = signal.SIGKILL) -> str:
    worker = _actor(run, "Worker", rng)
    restarted = run.watch(RESTART)
    where = _into_training(run, rng)
    worker.send_signal(number)
    _await_restart(run, restarted)
    run.wait("the worker's end", lambda: not is_alive(worker))
    return where


def kill_reader(run: DrillRun, rng: Random, number: int = signal.SIGKILL) -> str:
    reader = _actor(run, "Reader", rng)
    replaced = run.watch("another has taken its place")
    where = _into_training(run, rng)
    reader.send_signal(number)
    run.wait("a new reader", lambda: replaced() and not is_alive(reader))
    return where


def kill_driver(run: DrillRun, rng: Random, number: int = signal.SIGKILL) -> str:
    assert run.driver
    stopped = run.watch("Stopped at step")
    where = _into_training(run, rng)
    run.driver.send_signal(number)
    run.await_exit(-number if number == signal.SIGKILL else 128 + number)
    if number != signal.SIGKILL and not stopped():
        raise DrillError(Failure.UNRECOVERED, "the run has ended without a save")
    return where


def kill_starting_driver(run: DrillRun, rng: Random) -> str:
    """Strike once the start has come to a random one of its milestones, and a little later."""
    milestone = rng.choice(["Run folder:", "Plan:"][bool(run.driver) :])
    run.wait(milestone, run.watch(milestone))
    run.sleep(delay := rng.uniform(0, 1.5))
    assert run.driver
    run.driver.kill()
    run.await_exit(-signal.SIGKILL)
    return f"{delay:.2f} s after {milestone!r}"


def kill_server(run: DrillRun, rng: Random) -> str:
    _await_server(run)
    where = _into_training(run, rng)
    run.client.server = None
    run.server.process.kill()
    if run.server.process.wait() != -signal.SIGKILL:
        raise DrillError(Failure.UNRECOVERED, f"the server had ended:\n{run.log('server')[-2000:]}")
    run.start_server()
    return where


def lose_node(run: DrillRun, rng: Random) -> str:
    restarted = run.watch(RESTART)
    where = _into_training(run, rng)
    command.kill(run.nodes.pop(rng.randrange(WORKERS)))
    run.add_node()
    _await_restart(run, restarted)
    return where


def pause(victim: str, run: DrillRun, rng: Random) -> str:
    """Freeze a process for less than the heartbeat allows."""
    assert run.driver
    if victim == "server":
        _await_server(run)
        process = psutil.Process(run.server.process.pid)
    else:
        process = psutil.Process(run.driver.pid) if victim == "driver" else _actor(run, victim, rng)
    where = _into_training(run, rng)
    with _frozen(run, process):
        run.sleep(seconds := rng.uniform(0.3, 3))
    return f"for {seconds:.1f} s, {where}"


def outage(seconds: tuple[float, float], run: DrillRun, rng: Random) -> str:
    """Fail all or half of the store's requests, for a time from the first that fails."""
    faults: list[Fault] = [500, 503, DROP, CUT]
    fault = rng.choice(faults)
    share = rng.choice([0.5, 1])
    length = rng.uniform(*seconds)
    draws = Random(rng.random())
    failed: list[Request] = []

    def fail(request: Request) -> Fault | None:
        if draws.random() >= share:
            return None
        failed.append(request)
        return fault

    _into_training(run, rng)
    run.proxy.before = fail
    run.wait("a failed request", lambda: failed)
    run.sleep(length)
    run.proxy.reset()
    return f"{len(failed)} requests got {fault} in {length:.1f} s"


def fill_checkpoints_disk(run: DrillRun, rng: Random) -> str:
    explained = run.watch(NO_SPACE)
    folder = run.folder.path(run_files.CHECKPOINTS)
    with _sprung(run, Moment.NO_SPACE, rng, folder) as strike:
        run.await_exit(1)
    if not explained():
        raise DrillError(Failure.UNRECOVERED, f"no word of the disk in:\n{run.log()[-2000:]}")
    return strike.where


def fill_disk(name: str, run: DrillRun, rng: Random) -> str:
    """Fill the disk of a folder whose failure a run must outlast."""
    with _sprung(run, Moment.NO_SPACE, rng, str(run.home / name)) as strike:
        run.sleep(rng.uniform(0, 1))
    return strike.where


def damage_checkpoint(run: DrillRun, rng: Random) -> str:
    """Damage any file of the newest checkpoint that leaves another whole, and force a restore."""

    def settled() -> list[Manifest] | None:
        with suppress(FileNotFoundError):
            found = manifests(run.folder, run.damaged)
            return found if found and found[-1].step == run.allowed else None
        return None

    saved = run.watch(f"Saved step {run.allowed + run.scenario.save_steps} ")
    if not run.steps_left:
        raise Missed
    run.train(1)
    run.wait("the commit", saved)
    kept = run.wait("the checkpoints", settled)
    shared = set.intersection(*({file.file for file in x.files} for x in kept))
    if len(kept) < 2:
        raise Missed
    name = rng.choice([kept[-1].name, *(x.file for x in kept[-1].files if x.file not in shared)])
    noticed = run.watch(f"{name} ")
    run.damaged.add(name)
    where = _damage(run.folder / run_files.CHECKPOINTS, name, rng, may_remove=name != kept[-1].name)
    if name == kept[-1].name:  # only a new driver reads manifests
        assert run.driver
        run.driver.kill()
        run.await_exit(-signal.SIGKILL)
    else:
        restarted = run.watch(RESTART)
        _actor(run, "Worker", rng).kill()
        _await_restart(run, restarted)
    resumed = run.watch("Resumed from step")
    run.wait("the resume", resumed)
    if not noticed():
        raise DrillError(Failure.WRONG, f"the run has resumed with no word of {where}")
    return where


def damage_version(kind: Kind, run: DrillRun, rng: Random) -> str:
    """Damage a new version while the server is frozen, and train until a new export heals it."""

    def newer(kind: Kind, than: int) -> int:
        """Train until a later version has this kind, and return its number."""
        while not (found := [n for n, x in run.audit.checked if x == kind and n > than]):
            if not run.steps_left:
                raise Missed
            run.train(1)
            _await_version(run)
        return max(found)

    _await_server(run)
    with _frozen(run, psutil.Process(run.server.process.pid)):
        run.audit.poll()
        number = newer(kind, than=run.audit.index.versions[-1].number)
        folder = folder_name(kind, number)
        name = f"{folder}/{rng.choice(sorted((run.published / folder).sizes()))}"
        where = _damage(run.published, name, rng)
        noticed = run.watch(name, of="server")
    run.wait("the server's turn", lambda: noticed() or run.server.step() == run.step)
    later = newer("full", than=number)
    run.wait("the server to move on", lambda: run.client.replies[-1].version >= later)
    if not noticed():
        raise Missed
    return where


def damage_index(run: DrillRun, rng: Random) -> str:
    _await_server(run)
    _await_version(run)
    noticed = run.watch(INDEX, of="server")
    where = _damage(run.published, INDEX, rng, may_remove=False, may_flip=False)
    run.audit.is_index_damaged = True
    # A full export that was under way may mend it before the server has looked.
    run.wait("the server's warning", lambda: noticed() or not run.audit.is_index_damaged)
    if not noticed():
        raise Missed
    return where


def damage_cache(run: DrillRun, rng: Random) -> str:
    with _sprung(run, Moment.BIT_FLIP, rng, run.folder.path(run_files.CACHE)) as strike:
        run.allow(stream.FILE_STEPS)
        run.await_exit(2)
    if f"{strike.where} is damaged" not in run.log():
        raise DrillError(Failure.UNRECOVERED, f"no word of the cache in:\n{run.log()[-2000:]}")
    return strike.where


def damage_input(run: DrillRun, rng: Random) -> str:
    """Deliver the next file damaged. Once it is set aside, the right one takes its place."""
    if run.files * stream.FILE_STEPS >= run.steps:
        raise Missed
    rows = stream.file_rows(run.files)
    labels = rows["label"].to_pylist()
    labels[rng.randrange(len(labels))] = 7
    whole = io.BytesIO()
    pq.write_table(rows, whole)
    data = whole.getvalue()
    spoilt: dict[str, pa.Table | bytes] = {
        "a bad label": rows.drop_columns("label").append_column("label", pa.array(labels)),
        "a column missing": rows.drop_columns(rng.choice(rows.column_names)),
        "a part missing": data[:4] + data[rng.randrange(len(data) // 4, len(data) // 2) :],
    }
    how = rng.choice(list(spoilt))
    set_aside = run.watch("The file is set aside")
    deliver(spoilt[how], run.inbox, run.files)
    run.is_held = True
    run.allow(1)
    run.wait("the file to be set aside", set_aside)
    run.is_held = False
    return f"file {run.files} with {how}"


@contextmanager
def _sprung(
    run: DrillRun, moment: Moment, rng: Random, folder: str = "", saves: int = TRAP_SAVES
) -> Iterator[Strike]:
    """Arm a trap and train until it springs. One that can spring again does so during the block."""
    strike = run.shared / traps.STRIKE
    strike.unlink(missing_ok=True)
    trap = Trap(moment, rng.getrandbits(32), rng.randrange(WORKERS), folder)
    traps.store(run.shared / traps.ARMED, trap)
    run.allow(saves)
    run.wait("a trap", lambda: strike.exists() or run.step >= run.allowed)
    if not strike.exists() and traps.disarm(run.shared) and not strike.exists():
        raise Missed
    run.hold()
    yield run.wait("the strike", lambda: traps.load(strike))
    traps.disarm(run.shared)


@contextmanager
def _frozen(run: DrillRun, process: psutil.Process) -> Iterator[None]:
    process.suspend()
    try:
        run.wait("the freeze", lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def _damage(
    folder: Folder, name: str, rng: Random, may_remove: bool = True, may_flip: bool = True
) -> str:
    """Replace a file by one that is cut or has a bit flipped, or remove it."""
    how = rng.choice(["cut"] + ["flipped"] * 2 * may_flip + ["removed"] * may_remove)
    data = bytearray(folder.read(name))
    # A bit of a manifest's blank space or format is no damage, or another kind of it.
    place = rng.choice([n for n in rng.sample(range(len(data)), 32) if chr(data[n]) not in " \n"])
    data[place] ^= 1
    if how == "removed":
        folder.remove(name)
    else:
        folder.write(name, bytes(data[:place] if how == "cut" else data))
    return f"{name}, {how}"


def _into_training(run: DrillRun, rng: Random) -> str:
    """Let the run train on, and return at a random moment of that."""
    step = run.step
    run.allow(2)
    run.sleep(delay := rng.uniform(0, 0.4))
    return f"{delay:.2f} s after step {step}"


def _actor(run: DrillRun, kind: str, rng: Random) -> psutil.Process:
    return rng.choice(run.wait(f"a {kind}", lambda: run.actors(kind)))


def _await_restart(run: DrillRun, restarted: Callable[[], bool]) -> None:
    run.wait("a restart", restarted)
    run.restarts += 1


def _await_server(run: DrillRun) -> None:
    run.wait("the server's first answer", lambda: run.client.answering is run.server)


def _await_version(run: DrillRun) -> None:
    """Wait until the step that the run is paused at can be served."""
    run.wait("a version", lambda: (newest := run.audit.index.newest) and newest.step == run.step)
