"""Fits a checkpoint to the config of a new run (`run.init_from`), which may differ in any way.

`changes` compares the two configs' tables, inputs and labels by name. From that, `weights` moves
the dense model's weights to where their inputs now are, and `report` tells the user what is loaded.
The driver and each worker work this out for themselves, on the CPU, and get the same result.
"""
