"""Measures the machine that this process runs on, as input for the planner."""

import torch

from trainer.core.sections.cluster import ClusterConfig
from trainer.embeddings.plan import Machine
from trainer.io.disks import disk_of
from trainer.runtime.memory_stats import node_ram


def this_machine(
    config: ClusterConfig, node: str, neighbours: int, storage_dir: str, gpu: int = 0
) -> Machine:
    """Describe one worker's share of this machine.

    `neighbours` is the number of workers on the node, this one included. `gpu` is its GPU's index.
    """
    memory = node_ram() // neighbours
    if config.device == "cuda":
        memory = int(torch.cuda.get_device_properties(gpu).total_memory * config.gpus_per_worker)
    disk = disk_of(storage_dir)
    return Machine(node, config.device, memory, node_ram(), disk.free, disk.file_system)
