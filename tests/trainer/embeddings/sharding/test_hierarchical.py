"""Two nodes of two workers each."""

import pytest

from tests.support.runs import assert_matches_plain, plan_for, run
from tests.support.samples import click_config, load_splits, sharded
from trainer.runtime.comm import Communicator
from trainer.training.trainer import Trainer


@pytest.mark.parametrize("fixture", ["ranks", pytest.param("gpu_ranks", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "types",
    [
        ("row_wise",),
        ("table_row_wise",),
        ("table_wise", "table_row_wise", "data_parallel", "table_wise"),
        ("column_wise", "row_wise", "table_row_wise", "row_wise"),
    ],
)
def test_hierarchically_reduced_sums_match_the_plain_model(request, clicks_file, fixture, types):
    ranks, config = (
        request.getfixturevalue(fixture),
        click_config(clicks_file, tables=sharded(*types, exchange="pooled")),
    )
    plan = plan_for(config, 4, ranks.device, nodes=2)
    assert_matches_plain(run(ranks, 4, config, 20, plan=plan), config, 20)


def test_a_table_row_wise_sum_leaves_its_node_once(ranks, clicks_file):
    config = click_config(
        clicks_file, tables=sharded("table_row_wise", exchange="pooled"), train={"batch_size": 40}
    )
    plan, splits = plan_for(config, 4, nodes=2), load_splits(config)

    def floats_sent_to_the_other_node(comm):
        sent = []

        class Counting(Communicator):
            def all_to_all(self, values, send, receive, in_bf16=False):
                if values.is_floating_point():
                    sent.extend(n for w, n in enumerate(send) if w // 2 != self.rank // 2)
                return super().all_to_all(values, send, receive, in_bf16)

        list(Trainer(config, plan, splits, Counting(**vars(comm))).train(1))
        return sum(sent)

    # Each feature's padded width, for the half of the batch that is on the other node, both ways.
    assert sum(ranks.run(4, floats_sent_to_the_other_node)) == (12 + 24 + 8 + 12 + 8) * 20 * 2
