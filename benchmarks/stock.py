"""The peer: stock TorchRec's DLRM_DCN and pipelines, started from Shardline's initial weights."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.embeddings import fbgemm

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.datasets.utils import Batch as StockBatch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.train_pipeline import train_pipelines
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM_DCN

from benchmarks.measurement import Measurement
from benchmarks.workloads import Workload
from trainer.config import Config
from trainer.data.reader import Batch
from trainer.embeddings.caching import CACHED_SHARE
from trainer.embeddings.initial import initial_rows, row_blocks
from trainer.memory import settle
from trainer.models.build import build_model
from trainer.models.config import DcnV2Config

PIPELINES = {
    "base": train_pipelines.TrainPipelineBase,
    "sparse_dist": train_pipelines.TrainPipelineSparseDist,
    "semi_sync": train_pipelines.TrainPipelineSemiSync,
    "prefetch": train_pipelines.PrefetchTrainPipelineSparseDist,
}
PROFILED_STEPS = 10


@dataclass(frozen=True)
class Variant:
    pipeline: str
    precision: str  # tf32 or bf16
    mode: str  # eager, compiled, or graphed: compiled and replayed as CUDA graphs

    def __str__(self) -> str:
        return f"{self.pipeline}/{self.precision}/{self.mode}"


class _Head(nn.Module):
    """DLRM_DCN after its lookup, apart so that it can be compiled as a whole."""

    def __init__(self, dlrm: DLRM_DCN, bf16: bool) -> None:
        super().__init__()
        self.bottom, self.cross, self.top = dlrm.dense_arch, dlrm.inter_arch, dlrm.over_arch
        self._bf16 = bf16

    def forward(self, dense: Tensor, embeddings: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(dense.device.type, torch.bfloat16, self._bf16):
            logits = self.top(self.cross(self.bottom(dense), embeddings))
        return F.binary_cross_entropy_with_logits(logits.float().squeeze(1), labels)


@torch.fx.wrap  # the pipelines trace the model, and a compiled module cannot be traced
def _loss(head: nn.Module, names: list[str], pooled: KeyedTensor, batch: StockBatch) -> Tensor:
    in_order = list(pooled.keys()) == names
    embeddings = pooled.values() if in_order else KeyedTensor.regroup([pooled], [names])[0]
    return head(batch.dense_features, embeddings.unflatten(1, (len(names), -1)), batch.labels)


class _Model(nn.Module):
    def __init__(self, tables: nn.Module, head: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.tables, self.head, self._names = tables, head, names

    def forward(self, batch: StockBatch) -> tuple[Tensor, Tensor]:
        loss = _loss(self.head, self._names, self.tables(batch.sparse_features), batch)
        return loss, loss.detach().clone()  # a graph's next replay overwrites its outputs


def stock_batch(config: Config, batch: Batch) -> StockBatch:
    ids = KeyedJaggedTensor(
        list(config.features),
        batch.ids,
        lengths=batch.lengths.flatten(),
        length_per_key=batch.counts.tolist(),  # known on the host, it spares a wait for the GPU
    )
    return StockBatch(batch.dense, ids, batch.labels)


def measure(
    config: Config,
    variant: Variant,
    batches: Sequence[StockBatch],
    workload: Workload,
    device: torch.device,
) -> Measurement:
    """Train for the workload's steps, timing each window. Needs a process group of one."""
    on_gpu = device.type == "cuda"
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")
    synchronize: Callable[[], None] = torch.cuda.synchronize if on_gpu else lambda: None
    left_by_others = torch.cuda.memory_reserved() if on_gpu else 0
    pipeline = build_pipeline(config, variant, device)
    stream = itertools.cycle(batches)

    milliseconds, losses = [], []
    for window in range(workload.steps // workload.window):
        if window <= 1:  # what building and compiling have left in the cache does not count
            settle(device)
        synchronize()
        start = time.perf_counter()
        steps = [pipeline.progress(stream) for _ in range(workload.window)]
        synchronize()
        milliseconds.append(1000 * (time.perf_counter() - start) / workload.window)
        losses.append(float(torch.stack(steps).mean()))
    reserved = (torch.cuda.max_memory_reserved() - left_by_others) / 1e9 if on_gpu else None
    busy = _busy_milliseconds(pipeline, stream) if on_gpu else None
    return Measurement(f"TorchRec {variant}", milliseconds[workload.timed], losses, reserved, busy)


def build_pipeline(config: Config, variant: Variant, device: torch.device) -> Any:
    sparse, dense, shape = config.optimizer.sparse, config.optimizer.dense, config.model
    assert isinstance(shape, DcnV2Config)
    assert (sparse.name, dense.name) == ("rowwise_adagrad", "adagrad")
    specs = [
        EmbeddingBagConfig(table.rows, table.dim, name, feature_names=[name])
        for name, table in config.tables.items()
    ]
    tables = EmbeddingBagCollection(specs, device=torch.device("meta"))
    dlrm = DLRM_DCN(
        tables,
        config.data.dense_width,
        shape.bottom,
        [*shape.top, 1],
        shape.cross_layers,
        shape.cross_rank,
    )
    head: Any = _Head(dlrm, variant.precision == "bf16").to(device)
    _copy_dense_weights(build_model(config), head)
    optimizer = torch.optim.Adagrad(head.parameters(), dense.lr, eps=dense.eps)
    if variant.mode != "eager":
        mode = "reduce-overhead" if variant.mode == "graphed" else "default"
        head = torch.compile(head, dynamic=False, mode=mode)

    fused = {
        "optimizer": fbgemm.EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "learning_rate": sparse.lr,
        "eps": sparse.eps,
        "bounds_check_mode": fbgemm.BoundsCheckMode.NONE,
        "uvm_host_mapped": True,  # pinned memory; oversubscribed managed memory can hang a GPU
    }
    if variant.pipeline == "prefetch":
        fused |= {"prefetch_pipeline": True, "cache_load_factor": CACHED_SHARE}
    sharder = EmbeddingBagCollectionSharder(fused_params=fused)
    kernels = {"auto": "fused", "device": "fused", "host": "fused_uvm_caching"}
    whole = {n: table_wise(0, compute_kernel=kernels[t.storage]) for n, t in config.tables.items()}
    plan = construct_module_sharding_plan(tables, whole, sharder, 1, 1, device.type)
    model = DistributedModelParallel(
        _Model(tables, head, list(config.features)),
        device=device,
        plan=ShardingPlan({"tables": plan}),
        sharders=[sharder],
        init_data_parallel=False,  # on one worker, DDP would only cost time
    )
    _initialise_tables(config, model.module.tables.state_dict(), device)
    options = {"start_batch": 0} if variant.pipeline == "semi_sync" else {}
    return PIPELINES[variant.pipeline](model, optimizer, device, **options)


@torch.no_grad()
def _copy_dense_weights(ours: Any, head: _Head) -> None:
    theirs = head.cross.crossnet
    cross = zip(theirs.V_kernels, theirs.W_kernels, theirs.bias, strict=True)
    targets = [*head.bottom.parameters(), *itertools.chain(*cross), *head.top.parameters()]
    for target, source in zip(targets, ours.parameters(), strict=True):
        target.copy_(source)


@torch.no_grad()
def _initialise_tables(config: Config, state: dict[str, Any], device: torch.device) -> None:
    for name, table in config.tables.items():
        (shard,) = state[f"embedding_bags.{name}.weight"].local_shards()
        for block in row_blocks(table.rows, table.dim, device):
            rows = torch.arange(block.start, block.stop, device=device)
            shard.tensor[block] = initial_rows(
                config.run.seed, name, table.init_scale, rows, range(table.dim)
            )


def _busy_milliseconds(pipeline: Any, stream: Iterator[StockBatch]) -> float:
    """Return how long in a step any kernel or copy runs: the step time with an ideal host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_STEPS):
            pipeline.progress(stream)
        torch.cuda.synchronize()
    spans = sorted(
        (event.time_range.start, event.time_range.end)
        for event in profile.events()
        if event.device_type.name == "CUDA" and not event.is_user_annotation
    )
    busy = reached = 0.0
    for start, end in spans:
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy / 1000 / PROFILED_STEPS
