"""Fits a scorer to its machine: its devices, its batches, and the memory left for the tables."""

from collections.abc import Callable
from math import ceil, prod

import torch

from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import UserError
from trainer.core.sections.train import local_batch_size
from trainer.inference.options import Options
from trainer.models.build import shapes_of
from trainer.models.sizes import model_sizes
from trainer.planner.budget import HOST_SHARE, USABLE_SHARE
from trainer.planner.inference import Placement, TableBytes, place_tables
from trainer.runtime import gpus

# How many fp32 copies of a batch's embeddings to leave memory for. Each batch in flight has them as
# looked up and as merged.
EMBEDDING_COPIES = 8


def batch_size(saved: CheckpointReader, options: Options) -> int:
    """Return the given batch size, or one worker's in training, which is known to fit."""
    train = saved.config.train
    cluster = saved.config.cluster
    return options.batch_size or local_batch_size(train.batch_size, cluster.workers or 1)


def dtype_of(saved: CheckpointReader, options: Options, device: torch.device) -> torch.dtype:
    """Return the precision that was asked for, or else what training uses on such a device."""
    as_trained = saved.config.train.uses_bf16(on_gpu=device.type != "cpu")
    uses_bf16 = options.precision == "bf16" if options.precision else as_trained
    return torch.bfloat16 if uses_bf16 else torch.float32


def explain_gpus(options: Options, key: str, warn: Callable[[str], None]) -> None:
    """Say which of this machine's GPUs cannot be used. `key` is the user's name for the device."""
    if options.device != "cpu":
        found = gpus.survey()
        gpus.report_unusable(
            len(found.usable), found.faults, key if options.uses_gpu(0) else None, warn
        )


def devices_here(options: Options) -> list[torch.device]:
    """Return the GPUs of this machine that a scorer is to use, or else the CPU."""
    usable = () if options.device == "cpu" else gpus.survey().usable
    if not options.uses_gpu(len(usable)):
        return [torch.device("cpu")]
    if options.gpus > len(usable):
        raise UserError(
            f"A scorer is to have {options.gpus:g} GPU{'s' * (options.gpus > 1)}, and this machine "
            f"has {len(usable)}. Ask for fewer, or for the device cpu."
        )
    return [torch.device("cuda", gpu.index) for gpu in usable[: ceil(options.gpus)]]


def table_bytes(saved: CheckpointReader, name: str) -> TableBytes:
    table = saved.manifest.tables[name]
    return TableBytes(table.scored_rows, table.dim, table.precision, saved.stored_rows(name))


def place_here(
    saved: CheckpointReader, options: Options, devices: list[torch.device], ram: int
) -> Placement:
    """Place the tables within the GPUs' free memory and `ram`, this scorer's bytes of RAM."""
    host_budget = options.host_gb * 1e9 if options.host_gb else HOST_SHARE[devices[0].type] * ram
    gpu_budgets = []
    if devices[0].type != "cpu":
        batch = batch_size(saved, options)
        shapes = shapes_of(saved.config.model_spec).features.values()
        embedding_bytes = 4 * EMBEDDING_COPIES * batch * sum(map(prod, shapes))
        torch.cuda.empty_cache()  # what an earlier model has left counts as free
        for free, total in map(torch.cuda.mem_get_info, devices):
            gpu_budgets.append(
                int(USABLE_SHARE * min(free, total * options.gpus)) - embedding_bytes
            )
        gpu_budgets[0] -= 4 * sum(model_sizes(saved.config.model_spec, batch))
    saved.check_tables(options.storage, "storage")
    sizes = {name: table_bytes(saved, name) for name in saved.config.tables}
    return place_tables(sizes, gpu_budgets, int(host_budget), options.storage)
