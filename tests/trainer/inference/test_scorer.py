"""A scorer gives the plain model's scores, wherever the tables lie."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support.runs import run
from tests.support.samples import BRISK, batch_of, click_config, files_at, write_clicks
from tests.support.scoring import CPU, PLACEMENTS, Trained, assert_scores, rich_config
from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import UserError
from trainer.data.transforms.encoder import Encoder
from trainer.inference import feed
from trainer.inference.inputs.reading import for_evaluation
from trainer.inference.memory_model import place_here
from trainer.inference.options import Options

GPU = torch.device("cuda:0")
DEVICES = [pytest.param(CPU, id="cpu"), pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)]


def scorer_on(trained, device, name, **options):
    """On a GPU, four devices are four sets of streams on the one."""
    placement = PLACEMENTS[name]
    return trained.scorer(placement, [device] * len(placement.devices), **options)


def valid_file(trained, encoder):
    return files_at(trained.saved.config.data.valid, encoder)[0]


@pytest.mark.parametrize("name", PLACEMENTS)
@pytest.mark.parametrize("device", DEVICES)
def test_any_placement_gives_the_plain_scores_and_the_runs_metrics(trained, device, name):
    scorer = scorer_on(trained, device, name)
    assert trained.expected.std() > 1e-3
    assert_scores(trained.predict(scorer), trained.expected)

    data, encoder = for_evaluation(trained.saved)
    evaluation = feed.evaluate(
        scorer, data, encoder, valid_file(trained, encoder).read(encoder.packing())
    )
    for label, metrics in evaluation.report.metrics(data.label)["labels"].items():
        assert metrics == pytest.approx(trained.valid["labels"][label], abs=1e-5)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", ["four devices", "four devices, host and disk"])
@pytest.mark.parametrize("compiled", [False, True])
def test_several_real_gpus_give_the_plain_scores(trained, name, compiled):
    devices = [torch.device("cuda", n % torch.cuda.device_count()) for n in range(4)]
    scorer = trained.scorer(PLACEMENTS[name], devices, compile=compiled)
    for _ in range(20):
        assert_scores(trained.predict(scorer), trained.expected, 1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_rounds_the_same_embeddings_whatever_their_source(trained, device):
    first, *others = (
        trained.predict(scorer_on(trained, device, name, precision="bf16")) for name in PLACEMENTS
    )
    assert 1e-6 < (first - trained.expected).abs().max() < 1e-2
    for scores in others:
        assert_scores(scores, first, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 1e-2)])
def test_the_graph_gives_the_plain_scores_also_in_a_short_batch(trained, precision, tolerance):
    name = "four devices, host and disk"
    scorer = scorer_on(trained, GPU, name, precision=precision, compile=True)
    assert scorer.dense.batch_size == 13
    assert_scores(trained.predict(scorer), trained.expected, tolerance)


@pytest.mark.gpu
def test_a_users_model_that_cannot_be_captured_scores_eagerly(tmp_path):
    path = write_clicks(tmp_path / "clicks.parquet", 100)
    model = {"name": "tests.support.own_models:Branching", "bottom": None, "top": None}
    trained = Trained.alone(click_config(path, model=model))
    placement = place_here(trained.saved, Options(), [GPU], 2**30)
    assert placement.tables() == {"device": ["flag", "tag", "item", "user"], "host": [], "disk": []}
    scorer = trained.scorer(placement, [GPU], compile=True)
    assert "runs eagerly" in scorer.dense.warning
    assert_scores(trained.predict(scorer), trained.expected)


@pytest.fixture(scope="module")
def samples(trained):
    encoder = Encoder.of(trained.saved.config.data_spec)
    return next(valid_file(trained, encoder).read(encoder.packing()))


def one_by_one(trained, samples, count):
    """Many of these have no id at all for some feature."""
    encoder = Encoder.of(trained.saved.config.data_spec)
    for n in range(count):
        yield batch_of(encoder, samples.slice(n, 1), 2, trained.saved.manifest.scaling)


@pytest.mark.parametrize("name", ["device", "four devices, host and disk", "disk"])
@pytest.mark.parametrize("device", DEVICES)
def test_any_number_of_batches_comes_out_whole_and_in_order(trained, samples, device, name):
    scorer = scorer_on(trained, device, name)
    for count in (0, 1, 2, 7, 8, 9, 10, 25):
        found = [logits[0] for _, logits in scorer.logits(one_by_one(trained, samples, count))]
        assert len(found) == count
        for logits, expected in zip(found, trained.expected, strict=False):
            assert_scores(logits.double().sigmoid(), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_scorer_outlives_a_failed_lane_and_a_caller_that_stops(trained, samples, device):
    scorer = scorer_on(trained, device, "disk")
    batches = list(one_by_one(trained, samples, 12))
    batches[5] = batches[5]._replace(counts=None)
    with pytest.raises(AttributeError):
        list(scorer.logits(batches))
    next(scorer.logits(one_by_one(trained, samples, 12)))
    assert_scores(trained.predict(scorer), trained.expected)


def test_a_table_on_disk_leaves_no_file_and_an_unusable_folder_is_named(trained, tmp_path):
    scorer = scorer_on(trained, CPU, "disk", storage_dir=str(tmp_path / "rows"))
    assert Path("/proc/self/maps").read_text().count(str(tmp_path / "rows")) == 4
    assert (scorer.placement.tables()["device"], list((tmp_path / "rows").iterdir())) == ([], [])
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot keep a table in .*file"):
        scorer_on(trained, CPU, "disk", storage_dir=str(tmp_path / "file"))


def automatic(trained):
    placement = place_here(trained.saved, Options(host_gb=1), [torch.device("cpu")], ram=2**31)
    return trained.predict(trained.scorer(placement))


def test_a_warm_started_model_makes_unseen_rows_by_its_parents_seed(ranks, trained, tmp_path):
    config = rich_config(tmp_path, run={"seed": 5}, optimizer=BRISK)
    start = run(ranks, 1, rich_config(tmp_path), 1).start(resumes=False)
    warm = Trained(run(ranks, 1, config, 1, start=start).checkpoint)
    assert warm.saved.manifest.seed != warm.saved.config.run.seed
    assert_scores(automatic(warm), warm.expected)


def test_a_table_far_larger_than_the_machine_takes_only_its_trained_rows(trained):
    """As a table's size decides its hashing, this is another model, whose user rows are all new."""
    tables = dict(trained.saved.config.tables)
    tables["user"] = tables["user"].model_copy(update={"rows": 10**13})
    sizes = dict(trained.saved.manifest.tables)
    sizes["user"] = sizes["user"].model_copy(update={"rows": 10**13})
    huge = Trained(trained.checkpoint)
    huge.saved = replace(
        trained.saved,
        config=trained.saved.config.model_copy(update={"tables": tables}),
        manifest=trained.saved.manifest.model_copy(update={"tables": sizes}),
    )
    scores, has_no_user = automatic(huge), trained.rows["user"].is_null().to_pylist()
    assert_scores(scores[has_no_user], trained.expected[has_no_user])
    assert (scores - trained.expected).abs().max() > 1e-3


def test_damage_is_refused_and_never_passed_over(trained, tmp_path):
    root = Path(shutil.copytree(trained.checkpoint.parent, tmp_path / "checkpoints"))
    chunk = root / trained.saved.manifest.layers[-1][0].file
    chunk.write_bytes(chunk.read_bytes()[:-4] + b"oops")
    with pytest.raises(UserError, match=f"{chunk} does not match its checksum"):
        automatic(Trained(tmp_path))
    chunk.unlink()
    with pytest.raises(UserError, match=f"{chunk} is missing. .* whole: .*step-000000000004"):
        CheckpointReader.open(str(tmp_path))
    assert CheckpointReader.open(str(root / "step-000000000004")).manifest.step == 4


def test_a_class_that_has_changed_since_training_is_refused(trained):
    config = trained.saved.config
    other = config.model_copy(update={"model": config.model.model_copy(update={"top": [3]})})
    with pytest.raises(
        UserError, match=r"din does not fit the checkpoint. For top.hidden.0.weight"
    ):
        replace(trained.saved, config=other).model()
