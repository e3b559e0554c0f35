"""Plans a scorer: which of its devices, its RAM or its disk holds which columns of which table.

Unlike training's plan, this one is for a single process, with no optimizer state and no exchange.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainer.core.errors import UserError
from trainer.core.formatting import format_bytes
from trainer.core.schema import Precision, Tier
from trainer.embeddings.plan import padded
from trainer.embeddings.storage.disk.index import BYTES_PER_KEY
from trainer.embeddings.tables.row_layout import DTYPES

SMALL_TABLE_BYTES = 2**24


class ScoringShard(NamedTuple):
    """A scorer's shard: some columns of a table."""

    table: str
    columns: range
    whole: bool  # or else only the trained rows are kept, and the others made when asked for


@dataclass
class Placement:
    """The shards on each of a scorer's devices, in its RAM and on its disk."""

    devices: list[list[ScoringShard]]  # the first also has the dense model
    on_gpu: bool = False
    host: list[ScoringShard] = field(default_factory=list)
    disk: list[ScoringShard] = field(default_factory=list)

    def tables(self) -> dict[Tier, list[str]]:
        """Return the names of the tables in each tier."""
        on_devices = [held for device in self.devices for held in device]
        tiers: dict[Tier, list[ScoringShard]] = {
            "device": on_devices,
            "host": self.host,
            "disk": self.disk,
        }
        return {tier: list(dict.fromkeys(h.table for h in held)) for tier, held in tiers.items()}


class TableBytes:
    """The bytes that one table's weights take: a `column`, the `whole`, or only `stored` rows."""

    def __init__(self, rows: int, dim: int, precision: Precision, stored_rows: int) -> None:
        itemsize = DTYPES[precision].itemsize
        self.dim = dim
        self.column = rows * itemsize
        self.whole = self.column * padded(dim)
        self.stored = stored_rows * (dim * itemsize + BYTES_PER_KEY)
        self.is_worth_whole = self.whole <= SMALL_TABLE_BYTES or 2 * stored_rows >= rows


def place_tables(
    sizes: Mapping[str, TableBytes], gpus: Sequence[int], ram: int, asked: Mapping[str, Tier]
) -> Placement:
    """Put each table in the fastest tier that holds it, or in the one `asked` for.

    `gpus` and `ram` are the bytes that tables may take. Tables with a tier asked for go first, and
    then the smallest. With no GPU, the CPU is the device, and the RAM is its memory.
    """
    free = [*gpus, ram]  # the last item is the RAM, which with no GPU is device 0 too
    devices = range(len(gpus) or 1)
    placement = Placement([[] for _ in devices], bool(gpus))
    for name in sorted(sizes, key=lambda name: (name not in asked, sizes[name].whole)):
        size = sizes[name]
        tier = asked.get(name)
        wanted = tier == "device" or (not tier and (gpus or size.is_worth_whole))
        columns_by_device = _split_columns(size, [free[n] for n in devices]) if wanted else None
        if columns_by_device:
            for device, columns in columns_by_device.items():
                placement.devices[device].append(ScoringShard(name, columns, whole=True))
                free[device] -= size.column * padded(len(columns))
            continue
        if tier == "device":
            raise _too_large(name, size.whole, sum(free[n] for n in devices), tier)
        whole = size.is_worth_whole and size.whole <= free[-1]
        needed = size.whole if whole else size.stored
        if tier != "disk" and needed <= free[-1]:
            placement.host.append(ScoringShard(name, range(size.dim), whole))
            free[-1] -= needed
        elif tier == "host":
            raise _too_large(name, needed, free[-1], tier)
        else:
            placement.disk.append(ScoringShard(name, range(size.dim), whole=False))
    return placement


def _split_columns(size: TableBytes, free: Sequence[int]) -> dict[int, range] | None:
    """Split a table's columns over as few devices as hold it, or return None if all cannot.

    Unlike blocks of rows, blocks of columns need no adding up: they lie side by side in the output.
    """
    columns_by_device = {}
    start = 0
    for device in sorted(range(len(free)), key=lambda device: -free[device]):
        fitting = max(free[device], 0) // size.column // 4 * 4  # widths are padded to 4
        stop = min(start + fitting, size.dim)
        if stop > start:
            columns_by_device[device] = range(start, stop)
            start = stop
    return columns_by_device if start == size.dim else None


def _too_large(name: str, needed: int, left: int, tier: Tier) -> UserError:
    return UserError(
        f"storage: the table {name!r} needs {format_bytes(needed)} of {tier} memory, and "
        f"{format_bytes(max(left, 0))} is left. Leave its tier open, or choose disk."
    )
