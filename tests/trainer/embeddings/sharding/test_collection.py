import torch

from tests.support.runs import plan_for
from trainer.config import Config
from trainer.embeddings.sharding.collection import ShardedEmbeddings
from trainer.ops.jagged import SparseFeatures


def test_a_row_wise_mean_divides_no_other_table(group):
    ranks, workers = group
    kinds = [
        ("row_wise", "mean"),
        ("row_wise", "sum"),
        ("table_wise", "sum"),
        ("table_wise", "mean"),
    ]
    config = Config.model_validate(
        {
            "data": {"train": "unused", "label": "label"},
            "tables": {
                f"t{i}": {"rows": 12, "dim": 4, "sharding": s} for i, (s, _) in enumerate(kinds)
            },
            "features": {
                f"f{i}": {"table": f"t{i}", "pooling": p} for i, (_, p) in enumerate(kinds)
            },
            "train": {"batch_size": 2 * workers},
        }
    )
    plan = plan_for(config, workers, ranks.device)

    def look_up_ones(comm):
        tables = ShardedEmbeddings(config.embedding_spec, plan, comm, depth=1)
        for _, tensors in tables.tensors():
            tensors["weights"].fill_(1)
        lengths = torch.full((4, 2), 4, dtype=torch.int32, device=comm.device)
        ids, counts = torch.tensor([0, 3, 7, 11] * 8, device=comm.device), torch.full((4,), 8)
        routes, needs, divisor, _ = tables.route(SparseFeatures(lengths, ids, None), counts)
        sizes = needs.cpu()  # every worker has the same ids
        bags, indices = tables.input_dist(routes, sizes, training=True)
        sums, rows, _ = tables.lookup(bags, indices)
        pooled, _ = tables.merge(*tables.output_dist(sums, rows, sizes), indices, divisor)
        return pooled.tolist()

    expected = [1] * 4 + [4] * 4 + [4] * 4 + [1] * 4
    assert ranks.run(workers, look_up_ones) == [[expected] * 2] * workers
