"""A scorer's stages and their schedule, for the executor that also runs training."""

import re
from collections.abc import Sequence

import torch

from trainer.pipeline.schedule import HOST, THREAD_LANES, Row, Schedule
from trainer.pipeline.stage import Stage

RESULTS = ("batch", "host_logits")


def device_of(lane: str, devices: Sequence[torch.device]) -> torch.device:
    """Return where a lane's stream is. All but those of the other devices are on the first."""
    found = re.match(r"device(\d+) ", lane)
    return devices[int(found[1]) if found else 0]


def stages(sources: Sequence[str]) -> tuple[Stage, ...]:
    """Sources are called `host`, `disk`, and `device0` onwards."""
    places = {f"places_{source}": "merged" for source in sources}
    declared = [
        Stage.of("read", "-> batch"),
        Stage.of("make_room", f"batch -> merged {' '.join(places)}", on_host="batch", parts=places),
        Stage.of("copy_in", "batch -> dense lengths", on_host="batch"),
        Stage.of("dense", "dense merged lengths -> logits", uses="weights"),
        Stage.of("copy_out", "logits -> host_logits"),
    ]
    for source in sources:
        ids, found, place = (f"{name}_{source}" for name in ("ids", "found", "places"))
        declared += [
            Stage.of(f"copy_in_{source}", f"batch -> {ids}", on_host="batch", views={ids: "batch"}),
            Stage.of(f"look_up_{source}", f"{ids} -> {found}", uses=f"tables_{source}"),
            Stage.of(f"send_{source}", f"{found} {place} ->", changes=place),
        ]
    return tuple(declared)


def schedule(sources: Sequence[str]) -> Schedule:
    """Later batches are looked up and sent during this one's dense pass.

    The output is made on a lane of its own, so a source that waits for it waits for nothing else.
    The host has to wait for a thread on a stream's behalf. So threads work a batch further ahead,
    and what they find is sent last, when the host has nothing else left to issue.
    """
    rows = [Row("read", 2, HOST), Row("make_room", 2, "room"), Row("copy_in", 2, "copy")]
    last = []
    for source in sources:
        tables = f"{source} tables"
        copy = f"{source} copy"
        take, look_up, send = (f"{verb}_{source}" for verb in ("copy_in", "look_up", "send"))
        if tables in THREAD_LANES:
            rows += [Row(take, 2, tables), Row(look_up, 2, tables)]
            last.append(Row(send, 0, copy))
        else:
            rows += [Row(take, 2, copy), Row(look_up, 1, tables), Row(send, 1, tables)]
    return (*rows, *last, Row("dense", 0, "compute"), Row("copy_out", 0, "compute"))
