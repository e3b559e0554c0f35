from dataclasses import replace

import numpy as np
import pytest

from benchmarks.sequences.steps import SMALL, WORKLOAD, compare, model_flops


@pytest.mark.slow
def test_padded_torchrec_hstu_learns_what_shardline_does(tmp_path):
    workload = replace(WORKLOAD, batches=2, steps=8, window=2)
    settings = [*SMALL, "model.layers=2", "optimizer.dense.lr=0.01"]
    (ours, peer), mismatches = compare(workload.with_settings(settings), True, tmp_path)
    assert not mismatches
    losses = [float(row["Loss of the third epoch"]) for row in (ours, peer)]
    assert losses[0] == pytest.approx(losses[1], abs=2e-4)


def test_flops_count_only_real_tokens_and_causal_pairs():
    projections = 3 * (512 * 2048 + 512 * 512)
    attention = 6 * 2 * 512
    loss = 4 * (1024 + 512) * 512
    # Each product is two operations, and has two more products in the backward pass.
    expected = 2 * 3 * (4 * (projections + attention) + loss)
    assert model_flops(WORKLOAD.config(), np.array([3])) == expected
