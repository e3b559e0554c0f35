"""An export on a GPU against the same on the CPU. Triton's interpreter runs the kernels too."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.support.samples import RANKERS, SEQUENCE
from tests.trainer.export.test_export import export, trained_with
from tests.trainer.serving.test_export import STORED, USERS, request_of
from tests.trainer.serving.test_tables import DIM, KINDS, all_ids, opened, updates
from trainer.data.records.collation import InputArrays
from trainer.serving import lookup_kernels
from trainer.serving.export import Export, TableUpdate
from trainer.serving.lookup_kernels import FEATURE, Pooling
from trainer.serving.tables import CPU, describe

LENGTH = 20  # of the longest bag, which takes a program two rounds
FEATURES = np.array(
    [
        (0, Pooling.SUM, False, 0, 0),
        (1, Pooling.SUM, True, 0, DIM),
        (2, Pooling.MEAN, False, 0, 2 * DIM),
        (1, Pooling.SEQUENCE, True, 1, 0),
    ],
    FEATURE,
)


def check_kernels(folder, device, samples, rows):
    from trainer.serving import gpu_kernels
    from trainer.serving.gpu import Staging

    rng = np.random.default_rng(0)
    on_host, on_device = [], []
    for kind, precision in zip(KINDS, ["int8", "fp16", "fp32"], strict=True):
        (folder / kind).mkdir(exist_ok=True)
        table, values = opened(folder / kind, kind, precision)
        pair = table, table.on(device)
        for update, _ in updates(kind, values, 12):
            pair = [x.updated(update) for x in pair]
        on_host.append(pair[0])
        on_device.append(pair[1])
    lengths = rng.integers(LENGTH + 1, size=(len(FEATURES), samples), dtype="i4")
    lengths[:, 0] = LENGTH - 1
    lengths[:, 1:2] = 0
    counts = lengths.sum(axis=1)
    kinds = [KINDS[n] for n in FEATURES["table"]]
    ids = np.concatenate([rng.choice(all_ids(x), n) for x, n in zip(kinds, counts, strict=True)])
    weights = rng.random(2 * len(ids), "f4")

    def outputs(where):
        found = [torch.full((rows, n * DIM), np.nan, device=where) for n in (3, LENGTH)]
        return found, torch.tensor([(x.data_ptr(), x.shape[1]) for x in found], device=where)

    expected, targets = outputs(CPU)
    bags = lengths, ids, weights
    lookup_kernels.look_up(FEATURES, *describe(on_host, CPU), *bags, targets.numpy(), rows)
    staging = Staging(device)
    (at,) = staging.send([(FEATURES, InputArrays(None, *bags))])
    described = [torch.tensor(x.view("i8"), device=device) for x in describe(on_device, device)]
    found, targets = outputs(device)
    with patch.object(gpu_kernels, "MAX_COLUMNS", 4):
        gpu_kernels.look_up(staging.staged, at, lengths.shape, described, targets, rows, DIM)
    torch.testing.assert_close([x.cpu() for x in found], expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("samples", "rows"), [(3, 3), (1, 3)])
def test_the_gpus_kernels_on_a_cpu(interpreter, tmp_path, samples, rows):
    interpreter.run(1, lambda comm: check_kernels(tmp_path, comm.device, samples, rows))


@pytest.mark.gpu
@pytest.mark.parametrize(("samples", "rows"), [(300, 300), (1, 300)])
def test_the_gpus_kernels(tmp_path, samples, rows):
    check_kernels(tmp_path, torch.device("cuda:0"), samples, rows)


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    return export(trained, tmp_path_factory.mktemp("on_gpu") / "model")


@pytest.mark.gpu
def test_requests_of_any_size_get_the_cpus_scores(trained, folder):
    on_cpu, on_gpu = Export.open(folder), Export.open(folder, "cuda")
    on_gpu.warm_up()
    many = trained.rows.take(np.arange(2500) % len(trained.rows))
    for data in (many, many[:1], many[:33], request_of(trained.rows, USERS)[0]):
        np.testing.assert_allclose(on_gpu.score(data), on_cpu.score(data), atol=1e-5)
    narrow = Export.open(folder, "cuda", precision="bf16").score(many)
    assert 1e-5 < np.abs(narrow - on_cpu.score(many)).max() < 1e-2


@pytest.mark.gpu
def test_tables_that_have_no_room_are_read_by_the_cpu(trained, folder):
    room = 3000 / torch.cuda.mem_get_info()[0]
    with patch("trainer.serving.gpu.TABLES_SHARE", room), pytest.warns(match="tables user, item,"):
        on_gpu = Export.open(folder, "cuda")
    for data in (trained.rows, request_of(trained.rows, USERS)[0]):
        np.testing.assert_allclose(on_gpu.score(data), Export.open(folder).score(data), atol=1e-5)


@pytest.mark.gpu
def test_versions_share_their_graphs_and_never_their_weights(trained, folder):
    state = trained.saved.model().state_dict()
    versions = [(Export.open(folder), Export.open(folder, "cuda"))]
    versions[0][1].warm_up()

    def check(n):
        on_cpu, on_gpu = versions[n % len(versions)]
        np.testing.assert_allclose(
            on_gpu.score(trained.rows), on_cpu.score(trained.rows), atol=1e-5
        )

    with patch("trainer.serving.gpu.Graph") as captured, ThreadPoolExecutor(4) as threads:
        running = threads.map(check, range(200))
        for step in range(1, 6):
            dense = {name: x * (1 + step / 5) for name, x in state.items()}
            rows = {
                "item": TableUpdate(
                    np.arange(0, 50, step), np.full((-(-50 // step), 10), step / 9, "f4")
                )
            }
            versions.append([x.updated(step, dense, rows) for x in versions[-1]])
        versions.append((versions[0][0], Export.open(folder, "cuda", like=versions[-1][1])))
        list(running)
        list(threads.map(check, range(50)))
    assert not captured.called


@pytest.mark.gpu
@pytest.mark.parametrize("is_eager", [False, True])
def test_a_replaced_model_frees_its_buffers_without_the_garbage_collector(folder, is_eager):
    """A server freezes its first version, so a cycle would keep that one's buffers forever."""
    gc.disable()
    try:
        with patch("trainer.serving.program.Program.reads_values", is_eager):
            served = Export.open(folder, "cuda")
            served.warm_up()
        runner = weakref.ref(served._engine._runner)
        served = Export.open(STORED / "format1/export", "cuda", like=served)
        assert runner() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted({*RANKERS} - {"din"}))
def test_every_model_is_captured(tmp_path, name):
    trained = trained_with(tmp_path, model={"name": name}, features=SEQUENCE)
    found = Export.open(export(trained, tmp_path / "model"), "cuda").score(trained.rows)
    np.testing.assert_allclose(found, trained.expected, atol=1e-5)


@pytest.mark.gpu
def test_a_retrieval_model_recommends_as_on_the_cpu():
    rows = pq.read_table(STORED / "format2_retrieval/valid.parquet")
    on_cpu, on_gpu = (Export.open(STORED / "format2_retrieval/export", x) for x in ("cpu", "cuda"))
    on_gpu.warm_up()
    assert on_gpu.recommend(rows)["items"].equals(on_cpu.recommend(rows)["items"])
