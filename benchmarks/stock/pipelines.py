"""Builds and times the peer: TorchRec's `DistributedModelParallel` under one of its pipelines."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from trainer.ops import fbgemm

# isort: split
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.train_pipeline import train_pipelines
from torchrec.distributed.types import ShardingEnv, ShardingPlan

from benchmarks.harness.measurement import Measurement
from benchmarks.stock.collision_free import admit, collision_free
from benchmarks.stock.hstu import StockHstu
from benchmarks.stock.models import StockBatch, StockDcn, StockDin
from benchmarks.stock.variants import Variant
from benchmarks.workloads import Workload
from trainer.checkpoint.reader import CheckpointReader
from trainer.config import Config
from trainer.embeddings.plan import Plan, TablePlan
from trainer.embeddings.storage.device import DenseStore
from trainer.models.build import build_model
from trainer.ops.initializer import fill_initial
from trainer.planner.cache_sizing import CACHED_SHARE
from trainer.runtime.memory_stats import synchronize_and_release

PIPELINES = {
    "base": train_pipelines.TrainPipelineBase,
    "sparse_dist": train_pipelines.TrainPipelineSparseDist,
    "semi_sync": train_pipelines.TrainPipelineSemiSync,
    "eval": train_pipelines.EvalPipelineSparseDist,
    "prefetch": train_pipelines.PrefetchTrainPipelineSparseDist,
}
MODELS = {"dcn_v2": StockDcn, "din": StockDin, "hstu": StockHstu}
COMPUTE_KERNELS = {"auto": "fused", "device": "fused", "host": "fused_uvm_caching"}  # by `storage`
DENSE_OPTIMIZERS: dict[str, Any] = {"adagrad": torch.optim.Adagrad, "adam": torch.optim.Adam}
SPARSE_OPTIMIZERS = {
    "rowwise_adagrad": fbgemm.EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adam": fbgemm.EmbOptimType.ADAM,
}
PROFILED_STEPS = 10


def start_lone_group(device: torch.device) -> None:
    """Start a process group of this process alone. TorchRec needs one even for one worker."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


@contextmanager
def lone_group(device: torch.device) -> Iterator[None]:
    start_lone_group(device)
    try:
        yield
    finally:
        dist.destroy_process_group()


def clear(device: torch.device) -> None:
    """Free what the last side has left, so that the next one's peak memory is its own."""
    torch.compiler.reset()
    gc.collect()
    if device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def measure(
    config: Config,
    variant: Variant,
    stream: Iterator[StockBatch],
    workload: Workload,
    device: torch.device,
    admitted: Sequence[StockBatch] = (),
) -> Measurement:
    """Train for the workload's steps, timing each window. Needs a `lone_group`.

    Collision-free tables start with the ids of the `admitted` batches.
    """
    on_gpu = device.type == "cuda"
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")
    synchronize: Callable[[], None] = torch.cuda.synchronize if on_gpu else lambda: None
    left_by_others = torch.cuda.memory_reserved() if on_gpu else 0
    pipeline = build_pipeline(config, variant, device)
    if admitted:
        admit(config, pipeline._model, admitted, device)

    step_ms = []
    losses = []
    for window in range(workload.steps // workload.window):
        if window <= 1:  # what building and compiling have left in the cache does not count
            synchronize_and_release(device)
        synchronize()
        start = time.perf_counter()
        step_losses = [pipeline.progress(stream) for _ in range(workload.window)]
        synchronize()
        step_ms.append(1000 * (time.perf_counter() - start) / workload.window)
        losses.append(float(torch.stack(step_losses).mean()))
    reserved = (torch.cuda.max_memory_reserved() - left_by_others) / 1e9 if on_gpu else None
    busy = gpu_busy_ms(pipeline, stream) if on_gpu else None
    return Measurement(
        name=f"TorchRec {variant}",
        window_step_ms=step_ms[workload.timed_windows],
        losses=losses,
        reserved_gb=reserved,
        gpu_busy_ms=busy,
    )


def build_pipeline(
    config: Config,
    variant: Variant,
    device: torch.device,
    saved: CheckpointReader | None = None,
    *,
    plan: Plan | None = None,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """Return a TorchRec pipeline that trains from Shardline's initial weights.

    Given a `saved` checkpoint, it scores with those weights instead. Several workers need
    Shardline's `plan`, and their `group` unless that is the default one.
    """
    workers = len(plan.machines) if plan else 1
    dense = config.optimizer.dense
    ours = saved.model().requires_grad_() if saved else build_model(config.model_spec)
    model: Any = MODELS[config.model.name](config, ours, variant.precision == "bf16")
    weights = model.head.to(device).parameters()
    # torch's Adagrad refuses to fuse on a GPU.
    is_fused = True if device.type == "cpu" or dense.name == "adam" else None
    optimizer = DENSE_OPTIMIZERS[dense.name](weights, dense.lr, eps=dense.eps, fused=is_fused)
    if variant.mode != "eager":
        mode = "reduce-overhead" if variant.mode == "graphed" else "default"
        model.head = torch.compile(model.head, dynamic=False, mode=mode)

    if variant.collision_free:
        tables = model.bags.embedding_bag_configs()
        model.remap = collision_free(variant.collision_free, tables, device)

    sharders = _sharders(config, variant, device)
    # TorchRec expects worker w on the GPU w % local_size, also where workers share one.
    local_size = min(workers, torch.cuda.device_count()) if device.type == "cuda" else workers
    plans = {}
    for path, sharder in sharders.items():
        placed = {
            name: _placement(plan.tables[name] if plan else None, COMPUTE_KERNELS[table.storage])
            for name, table in config.tables.items()
            if (name in config.input_schema.unpooled) == (path == "unpooled")
        }
        tables = getattr(model, path)
        plans[path] = construct_module_sharding_plan(
            tables, placed, sharder, local_size, workers, device.type
        )
    model = DistributedModelParallel(
        model,
        env=ShardingEnv.from_process_group(group) if group else None,
        device=device,
        plan=ShardingPlan(plans),
        sharders=list(sharders.values()),
        init_data_parallel=workers > 1,  # on one worker, DDP would only cost time
    )
    _fill_tables(config, model.state_dict(), saved)
    model.train(not saved)
    options = {"start_batch": 0} if variant.pipeline == "semi_sync" else {}
    return PIPELINES[variant.pipeline](model, optimizer, device, **options)


def _sharders(config: Config, variant: Variant, device: torch.device) -> dict[str, Any]:
    """Return a sharder for each of the model's collections of tables, by its attribute's name."""
    sparse = config.optimizer.sparse
    fused = {
        "optimizer": SPARSE_OPTIMIZERS[sparse.name],
        "learning_rate": sparse.lr,
        "eps": sparse.eps,
        "stochastic_rounding": sparse.stochastic_rounding,
        "bounds_check_mode": fbgemm.BoundsCheckMode.NONE,
        "uvm_host_mapped": True,  # pinned memory; oversubscribed managed memory can hang a GPU
    }
    if variant.pipeline == "prefetch":
        fused |= {"prefetch_pipeline": True, "cache_load_factor": CACHED_SHARE}
    sharders = {}
    if set(config.tables) != set(config.input_schema.unpooled):
        sharders["bags"] = EmbeddingBagCollectionSharder(fused_params=fused)
    if config.input_schema.unpooled:
        # With deduplication, TorchRec would also add up repeats' gradients in bf16, and lose some.
        in_bf16 = variant.precision == "bf16" and device.type == "cuda" and not variant.deduplicates
        sharders["unpooled"] = EmbeddingCollectionSharder(
            fused | ({"output_dtype": fbgemm.SparseType.BF16} if in_bf16 else {}),
            use_index_dedup=variant.deduplicates,
        )
    return sharders


def _placement(table: TablePlan | None, kernel: str) -> Any:
    """Shard a table by rows if Shardline does, and otherwise put it whole on its first worker.

    TorchRec's replicas would ignore the fused optimizer.
    """
    if table and table.cut_by_rows:
        return row_wise(compute_kernel=kernel)
    return table_wise(table.shards[0].worker if table else 0, compute_kernel=kernel)


@torch.no_grad()
def _fill_tables(config: Config, state: dict[str, Any], saved: CheckpointReader | None) -> None:
    """Give this worker's shards Shardline's initial rows, or those of the checkpoint."""
    stores = []
    for name, table in config.tables.items():
        prefix = (
            "unpooled.embeddings" if name in config.input_schema.unpooled else "bags.embedding_bags"
        )
        for shard in state[f"{prefix}.{name}.weight"].local_shards():
            first = shard.metadata.shard_offsets[0]
            rows = range(first, first + len(shard.tensor))
            columns = range(table.dim)
            if saved:
                whole = saved.shard(name)  # only a lone worker scores
                saved.initialize(whole, shard.tensor)
                stores.append(DenseStore({whole: {"weights": shard.tensor}}))
            else:
                fill_initial(shard.tensor, config.run.seed, name, table.init_scale, rows, columns)
    if saved:
        saved.restore(stores)


def gpu_busy_ms(pipeline: Any, stream: Iterator[StockBatch]) -> float:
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
    # Spans on different streams overlap, so this takes the length of their union.
    busy_microseconds = 0.0
    reached = 0.0
    for start, end in spans:
        busy_microseconds += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy_microseconds / 1000 / PROFILED_STEPS
