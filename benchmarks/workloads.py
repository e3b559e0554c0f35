"""The workloads of the speed benchmark: what differs from their recipe, and what is timed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from launch.config.loader import load_config
from trainer.config import Config

LARGEST = ("C1", "C10", "C20", "C21", "C22")
SMALL = ("cluster.device=cpu", "train.precision=bf16")
SMALL_ROWS = 100_000


@dataclass(frozen=True)
class Workload:
    settings: tuple[str, ...] = ()
    recipe: str = "mlperf_dcn_v2"
    batches: int = 64  # distinct ones
    steps: int = 320
    window: int = 64  # steps that are timed together
    warm_up: int = 1  # windows
    drain: int = 0  # last windows that are left out, as the pipeline's drain would flatter them
    pipelines: tuple[str, ...] = ("sync", "semi_sync")
    peers: tuple[str, ...] = ("base", "sparse_dist", "semi_sync")

    @property
    def timed(self) -> slice:
        return slice(self.warm_up, self.steps // self.window - self.drain)

    def config(self) -> Config:
        return load_config(self.recipe, self.settings)

    def changed(self, settings: Iterable[str]) -> Self:
        return replace(self, settings=(*self.settings, *settings))

    def small(self) -> Self:
        """The same model, with small tables, a 32nd of the batch and a quarter of the steps."""
        config = self.config()
        assert config.data.generate
        caps = {f"tables.{name}.rows": table.rows for name, table in config.tables.items()}
        columns = config.data.generate.columns.items()
        caps |= {f"data.generate.columns.{name}.values": x.values for name, x in columns}
        settings = [f"{key}={min(count, SMALL_ROWS)}" for key, count in caps.items()]
        counts = {key: getattr(self, key) // 4 for key in ("batches", "steps", "window")}
        settings.append(f"data.shuffle_window={config.data.shuffle_window // 128}")
        fewer = replace(self, **counts, drain=1)  # in short windows, the drain counts for much
        return fewer.changed([*settings, f"train.batch_size={config.train.batch_size // 32}"])


def _on_largest(*settings: str) -> tuple[str, ...]:
    return tuple(setting.format(name) for name in LARGEST for setting in settings)


WORKLOADS = {
    "dcn": Workload(),
    "dcn-65536": Workload(
        ("train.batch_size=65536",), batches=16, steps=80, window=16, pipelines=("sync",)
    ),
    # One epoch, in whose last window nothing is left to decode.
    "dcn-files": Workload(
        (*(f"tables.C{n}.ids=hash" for n in range(1, 27)), "data.in_memory=false"),
        batches=320,
        drain=1,
        pipelines=("sync",),
        peers=(),
    ),
    "din": Workload(recipe="long_history", pipelines=("sync",), peers=("base", "sparse_dist")),
    # An epoch touches more than twice the rows that the cache holds.
    "dcn-host": Workload(
        (*_on_largest("tables.{}.storage=host"), "storage.preallocate=true"),
        batches=128,
        steps=384,
        warm_up=2,
        pipelines=("sync",),
        peers=("prefetch",),
    ),
    # The default caches would hold every row of an epoch, and never miss again.
    "dcn-full": Workload(
        (
            *_on_largest("tables.{}.rows=40_000_000", "data.generate.columns.{}.values=40_000_000"),
            *_on_largest("tables.{}.cache_rows=500_000"),
            "storage.preallocate=true",
        ),
        batches=128,
        steps=384,
        warm_up=2,
        pipelines=("sync",),
        peers=(),
    ),
    # The first epoch stores the rows, and the second reads them back.
    "dcn-disk": Workload(
        (*_on_largest("tables.{}.storage=disk"), "storage.host_gb=1"),
        steps=112,
        window=8,
        warm_up=8,
        drain=1,
        pipelines=("sync",),
        peers=(),
    ),
}
