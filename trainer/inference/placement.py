"""Which of a scorer's devices, or its RAM or its disk, holds which columns of which table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import UserError
from trainer.core.formatting import amount
from trainer.core.schema import Tier
from trainer.embeddings.plan import padded
from trainer.embeddings.tables.row_layout import DTYPES

SMALL_TABLE_BYTES = 2**24
INDEX_BYTES = 35  # in RAM, for each row of a table that is not whole


class Held(NamedTuple):
    table: str
    columns: range
    whole: bool  # or else only the trained rows are kept, and the others made when asked for


@dataclass
class Placement:
    devices: list[list[Held]]  # the first also has the dense model
    on_gpu: bool = False
    host: list[Held] = field(default_factory=list)
    disk: list[Held] = field(default_factory=list)

    def tables(self) -> dict[Tier, list[str]]:
        on_devices = [held for device in self.devices for held in device]
        tiers: dict[Tier, list[Held]] = {"device": on_devices, "host": self.host, "disk": self.disk}
        return {tier: list(dict.fromkeys(h.table for h in held)) for tier, held in tiers.items()}


class Sizes:
    """Of one table's weights, in bytes."""

    def __init__(self, saved: CheckpointReader, name: str) -> None:
        table = saved.manifest.tables[name]
        stored_rows = saved.stored_rows(name)
        self.dim = table.dim
        self.column = table.rows * DTYPES[table.precision].itemsize
        self.whole = self.column * padded(table.dim)
        self.stored = stored_rows * (table.dim * DTYPES[table.precision].itemsize + INDEX_BYTES)
        self.is_worth_whole = self.whole <= SMALL_TABLE_BYTES or 2 * stored_rows >= table.rows


def place(
    saved: CheckpointReader, gpus: Sequence[int], ram: int, asked: Mapping[str, Tier]
) -> Placement:
    """Given the bytes that tables may take of each GPU and of RAM, put the smallest in first.

    With no GPU, the CPU is the device, and its room is the RAM.
    """
    saved.check_tables(asked, "storage")
    sizes = {name: Sizes(saved, name) for name in saved.config.tables}
    rooms = [*gpus, ram]
    devices = range(len(gpus) or 1)
    placement = Placement([[] for _ in devices], bool(gpus))
    for name in sorted(sizes, key=lambda name: (name not in asked, sizes[name].whole)):
        size = sizes[name]
        tier = asked.get(name)
        wanted = tier == "device" or (not tier and (gpus or size.is_worth_whole))
        if wanted and (cuts := _cut(size, [rooms[n] for n in devices])):
            for device, columns in cuts.items():
                placement.devices[device].append(Held(name, columns, whole=True))
                rooms[device] -= size.column * padded(len(columns))
            continue
        if tier == "device":
            raise _no_room(name, size.whole, sum(rooms[n] for n in devices), tier)
        whole = size.is_worth_whole and size.whole <= rooms[-1]
        needed = size.whole if whole else size.stored
        if tier != "disk" and needed <= rooms[-1]:
            placement.host.append(Held(name, range(size.dim), whole))
            rooms[-1] -= needed
        elif tier == "host":
            raise _no_room(name, needed, rooms[-1], tier)
        else:
            placement.disk.append(Held(name, range(size.dim), whole=False))
    return placement


def _cut(size: Sizes, rooms: Sequence[int]) -> dict[int, range] | None:
    """Return the columns of as few devices as hold a table, the roomiest first.

    Unlike blocks of rows, these need no adding up: each has a place of its own in the output.
    """
    cuts = {}
    start = 0
    for device in sorted(range(len(rooms)), key=lambda device: -rooms[device]):
        stop = min(start + max(rooms[device], 0) // size.column // 4 * 4, size.dim)
        if stop > start:
            cuts[device], start = range(start, stop), stop
    return cuts if start == size.dim else None


def _no_room(name: str, needed: int, left: int, tier: Tier) -> UserError:
    return UserError(
        f"storage: the table {name!r} needs {amount(needed)} of {tier} memory, and "
        f"{amount(max(left, 0))} is left. Leave its tier open, or choose disk."
    )
