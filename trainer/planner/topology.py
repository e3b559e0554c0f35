"""What the planner needs to know of the machine that this process runs on."""

import torch

from trainer.config import ClusterConfig
from trainer.embeddings.plan import Machine
from trainer.io.disks import disk_of
from trainer.runtime.memory_stats import node_ram


def this_machine(
    config: ClusterConfig, node: str, neighbours: int, storage_dir: str, gpu: int = 0
) -> Machine:
    """As one of the node's `neighbours` workers sees it, whose GPU has this index."""
    memory = node_ram() // neighbours
    if config.device == "cuda":
        memory = int(torch.cuda.get_device_properties(gpu).total_memory * config.gpus_per_worker)
    return Machine(node, config.device, memory, node_ram(), *disk_of(storage_dir)[1:])
