"""Stages touch what they declare, and nothing else."""

from dataclasses import replace

import pytest
import torch

from tests.support.audit import AuditedLane, Undeclared
from tests.support.runs import ALONE, learn
from trainer.pipeline.stage import Declarations
from trainer.training.stages import EVALUATION, RESULTS, TRAINING, with_peer_stages
from trainer.training.trainer import Trainer


def audited(case, comm, stages=TRAINING):
    lane = AuditedLane(Declarations(with_peer_stages(stages) if comm.size > 1 else stages, RESULTS))
    trainer = Trainer(*case, comm, lambda spec, device: lane)
    lane.name_state("dense_step", [trainer.dense.step])
    lane.name_state("weights", trainer.dense.tensors().values())
    for shard, tensors in trainer.tables.tensors():
        replicated = case.plan.tables[shard.table].sharding == "data_parallel"
        lane.name_state("replicas" if replicated else "shards", tensors.values())
    for store in trainer.tables.stores:
        replicated = case.plan.tables[store.shards[0].table].sharding == "data_parallel"
        lane.name_state("replicas" if replicated else "dirty_rows", [store.dirty.flags])
    return trainer


def changed(name, **fields):
    return [replace(stage, **fields) if stage.name == name else stage for stage in TRAINING]


@pytest.mark.parametrize("workers", [1, 2])
def test_stages_touch_only_what_they_declare(ranks, cases, workers):
    optimizer = {"sparse": {"name": "adagrad"}, "dense": {"name": "adam"}}
    both = [
        case._replace(config=case.config.model_validate(dict(case.config, optimizer=optimizer)))
        for case in cases("semi_sync", workers)
    ]

    def work(comm):
        for case in both:
            assert torch.equal(learn(audited(case, comm), 3), learn(Trainer(*case, comm), 3))
            assert audited(case, comm, EVALUATION).evaluate("valid").totals.rows

    ranks.run(workers, work)


def is_refused(cases, stages, message):
    for case in cases:
        try:
            learn(audited(case, ALONE, stages), 1)
        except Undeclared as error:
            return str(error) == message
    return False


def test_the_audit_notices_any_state_left_undeclared(cases):
    both = cases("sync")
    for stage in (stage for stage in TRAINING if not stage.eager):  # their state is no tensor
        for state in stage.uses:
            stages = changed(stage.name, uses=tuple({*stage.uses} - {state}))
            assert is_refused(both, stages, f"{stage.name} touches {state}")
        for state in {*stage.changes} - {*stage.reads}:
            stages = changed(stage.name, changes=(), uses=(*stage.uses, state))
            assert is_refused(both, stages, f"{stage.name} changes {state}")


def test_the_audit_notices_a_view_left_undeclared(cases):
    direct = cases("sync")[1:]
    merge, look_up = changed("merge", views=()), changed("look_up", views=())
    assert is_refused(direct, merge, "merge returns a view of sums")
    assert is_refused(direct, look_up, "update_shards touches routes")


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"collective": False}, "is a collective"), ({"changes": ()}, "changes weight_gradient")],
)
def test_the_audit_notices_what_an_all_reduce_does(ranks, cases, fields, message):
    case = cases("sync", 2)[0]

    def work(comm):
        with pytest.raises(Undeclared, match=f"all_reduce {message}"):
            learn(audited(case, comm, changed("all_reduce", **fields)), 1)

    ranks.run(2, work)
