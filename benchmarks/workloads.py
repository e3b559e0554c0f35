"""The workloads that the benchmarks train: what differs from their recipe, and what is timed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from actors.cluster.placement import resolve
from launch.config.loader import load_config
from trainer.config import Config

LARGEST_TABLES = ("C1", "C10", "C20", "C21", "C22")  # of dcn, at 10M rows each

# What `--small` changes.
SMALL_SETTINGS = ("cluster.device=cpu", "train.precision=bf16")
SMALL_ROWS = 100_000
SMALL_BATCH_DIVISOR = 32
SMALL_STEPS_DIVISOR = 4
SMALL_FILES_DIVISOR = 64  # of the steps from files, which are far more


@dataclass(frozen=True)
class Workload:
    """A recipe with overrides, how long it is trained, and on which sides."""

    settings: tuple[str, ...] = ()  # as key.path=value
    recipe: str = "mlperf_dcn_v2"
    batches: int = 64  # distinct ones, which are trained on again and again
    steps: int = 320
    window: int = 64  # steps that are timed together
    warm_up: int = 1  # first windows that are left out
    drain: int = 0  # last windows that are left out, as the pipeline's drain would flatter them
    pipelines: tuple[str, ...] = ("sync", "semi_sync")  # Shardline's
    peers: tuple[str, ...] = ("base", "sparse_dist", "semi_sync")  # stock TorchRec's pipelines
    from_files: bool = False  # Parquet with pyarrow's defaults, which the peer reads too
    text_ids: bool = False
    is_cached: bool = False  # under `data.cache_dir`
    is_scored: bool = False  # its files go through `predict` as well

    @property
    def timed_windows(self) -> slice:
        return slice(self.warm_up, self.steps // self.window - self.drain)

    def config(self) -> Config:
        return load_config(self.recipe, self.settings)

    def with_settings(self, settings: Iterable[str]) -> Self:
        return replace(self, settings=(*self.settings, *settings))

    def reading(self, data: object) -> Self:
        """Return the workload on this folder's files, in place of generated data."""
        return self.with_settings(["data.generate=null", f"data.train={data}"])

    def small(self) -> Self:
        """Return the same model with small tables, a smaller batch and fewer steps."""
        config = self.config()
        assert config.data.generate
        settings = []
        for name, table in config.tables.items():
            if table.rows:
                settings.append(f"tables.{name}.rows={min(table.rows, SMALL_ROWS)}")
        for name, column in config.data.generate.columns.items():
            settings.append(f"data.generate.columns.{name}.values={min(column.values, SMALL_ROWS)}")
        settings.append(f"train.batch_size={config.train.batch_size // SMALL_BATCH_DIVISOR}")
        divisor = SMALL_FILES_DIVISOR if self.from_files else SMALL_STEPS_DIVISOR
        shorter = replace(
            self,
            batches=self.batches // divisor,
            steps=self.steps // divisor,
            window=self.window // divisor,
            drain=1,  # in short windows, the drain counts for much
        )
        return shorter.with_settings(settings)


def device_for(config: Config) -> torch.device:
    """Return the device that `shardline train` would give this config's first worker here."""
    on_gpu = resolve(config.cluster, torch.cuda.device_count()).device == "cuda"
    return torch.device("cuda:0" if on_gpu else "cpu")


def _on_largest(*settings: str) -> tuple[str, ...]:
    """Repeat the settings for each of the largest tables, with its name in place of {}."""
    return tuple(setting.format(name) for name in LARGEST_TABLES for setting in settings)


def _from_files(workload: Workload, steps: int, *settings: str) -> Workload:
    """Return the workload from 16 files, which every epoch decodes anew.

    The timed ones of the `steps` should take 20 s on an H100.
    """
    return replace(
        workload.with_settings(["data.in_memory=false", *settings]),
        batches=2048,
        steps=steps,
        window=512,
        drain=1,
        pipelines=("sync",),
        peers=("sparse_dist",),
        from_files=True,
    )


def _on_all(setting: str) -> tuple[str, ...]:
    return tuple(setting.format(f"C{n}") for n in range(1, 27))


_MIXED_WIDTHS = tuple(
    f"tables.C{n}.dim={(16, 32, 64)[n % 3]}" for n in range(1, 27) if f"C{n}" not in LARGEST_TABLES
)
_EVERYDAY = Workload(recipe=str(Path(__file__).with_name("everyday.yaml")), steps=1280, window=256)
_DCN_FILES = _from_files(Workload(), 6144, *_on_all("tables.{}.ids=hash"))

FROM_FILES = {
    "dcn-files": replace(_DCN_FILES, is_scored=True),
    # The first epoch fills the cache, and is not timed.
    "dcn-cached": replace(_DCN_FILES, batches=1024, warm_up=2, is_cached=True, peers=()),
    "everyday-files": _from_files(_EVERYDAY, 25_600),
    "everyday-text-files": replace(_from_files(_EVERYDAY, 20_480), text_ids=True),
}

WORKLOADS = {
    "dcn": Workload(),
    "dcn-65536": Workload(
        ("train.batch_size=65536",), batches=16, steps=80, window=16, pipelines=("sync",)
    ),
    "dcn-mixed": Workload(_MIXED_WIDTHS, pipelines=("sync",)),
    "dcn-fp16": Workload(_on_all("tables.{}.precision=fp16"), pipelines=("sync",)),
    # Adam's state triples a row, so the tables are halved to fit.
    "dcn-adam": Workload(
        (
            *_on_largest("tables.{}.rows=5_000_000", "data.generate.columns.{}.values=5_000_000"),
            "optimizer.sparse={name: adam, lr: 0.000003}",
        ),
        pipelines=("sync",),
    ),
    "everyday": _EVERYDAY,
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
