from unittest.mock import patch

import pytest

from benchmarks.scaling import gpus


@pytest.mark.slow
def test_the_command_trains_on_cpu_workers_with_a_batch_for_each(capfd):
    with patch("sys.argv", ["gpus", "--small", "--workload=everyday", "--workers=2"]):
        gpus.main()
    _, _, row, *_ = capfd.readouterr().out.splitlines()
    workers, step, rate, *_ = (cell.split()[0] for cell in row.strip("| ").split(" | ")[:3])
    assert workers == "2"
    assert float(rate.replace(",", "")) * float(step) / 1000 == pytest.approx(2 * 256, rel=0.01)
