"""Checkpoints: a versioned manifest, and safetensors files of rows that any plan can restore.

`manifest` and `tensor_file` define the format. Workers save through `writer`, `staging` and
`spare_memory`, and load through `restore`. `keyed` does both for keyed tables, and `contents`
checks what is read. `warm_start` fits a checkpoint to a config that has changed, and `reader` opens
one for scoring and export.

The format is our own because `torch.distributed.checkpoint` cannot see the tiers or write deltas.
"""
