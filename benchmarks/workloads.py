"""The dcn shape in each tier: what differs from the `mlperf_dcn_v2` recipe, and what is timed."""

from dataclasses import dataclass

LARGEST = ("C1", "C10", "C20", "C21", "C22")


@dataclass(frozen=True)
class Workload:
    settings: tuple[str, ...] = ()
    batches: int = 64  # distinct ones
    steps: int = 320
    window: int = 64  # steps that are timed together
    warm_up: int = 1  # windows
    pipelines: tuple[str, ...] = ("sync", "semi_sync")
    peers: tuple[str, ...] = ("base", "sparse_dist", "semi_sync")


def _on_largest(*settings: str) -> tuple[str, ...]:
    return tuple(setting.format(name) for name in LARGEST for setting in settings)


WORKLOADS = {
    "dcn": Workload(),
    # An epoch touches more than twice the rows that the cache holds.
    "dcn-host": Workload(
        (*_on_largest("tables.{}.storage=host"), "storage.preallocate=true"),
        batches=128,
        steps=384,
        warm_up=2,
        pipelines=("sync",),
        peers=("prefetch",),
    ),
    # No batch comes twice, as the caches could hold them all.
    "dcn-full": Workload(
        (
            *_on_largest("tables.{}.rows=40_000_000", "data.generate.columns.{}.values=40_000_000"),
            "storage.preallocate=true",
        ),
        batches=128,
        steps=128,
        window=32,
        pipelines=("sync",),
        peers=(),
    ),
    # The first epoch stores the rows, and the second reads them back.
    "dcn-disk": Workload(
        (*_on_largest("tables.{}.storage=disk"), "storage.host_gb=1"),
        steps=80,
        window=4,
        warm_up=17,
        pipelines=("sync",),
        peers=(),
    ),
}
