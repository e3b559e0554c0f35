from dataclasses import replace

from benchmarks.keyed.speed import compare
from benchmarks.workloads import WORKLOADS


def test_a_tenth_of_each_batchs_distinct_ids_are_new_only_in_the_second_stream(tmp_path):
    workload = replace(WORKLOADS["everyday"], batches=2, steps=8, window=2, warm_up=1, drain=1)
    settings = ["cluster.device=cpu", "train.batch_size=256", "data.shuffle=false"]
    small = [f"tables.C{n}.rows=100" for n in range(1, 27)]
    rows, _ = compare(workload.with_settings([*settings, *small]), [], tmp_path)
    _, known, new = rows
    assert known["New"] == "0.0%"
    assert 9 < float(new["New"].rstrip("%")) < 11
