import string
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest

from launch.config.loader import load_config
from launch.config.reference import with_reference
from tests.support.command import ROOT
from trainer.core.errors import UserError
from trainer.core.sections.wandb import WandbConfig

MINIMAL = """\
data: {train: clicks.parquet, label: label}
tables:
  user: {rows: 100, dim: 8}
features:
  user_id: {table: user}
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=MINIMAL):
        (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(str(tmp_path / "config.yaml"), overrides)

    return load


def test_overrides_are_typed_by_the_config(load):
    config = load(
        "optimizer.dense.lr=1e-4",
        "tables.user.rows=2e6",
        "train.batch_size=1_024",
        "train.compile=false",
        "data.dense=[a, 007]",
        "model.top=32",
        "features.user_id.separator=|",
        "run.dir=2026: a=b #1",
    )
    assert config.optimizer.dense.lr == 1e-4
    assert (config.tables["user"].rows, config.tables["user"].dim) == (2_000_000, 8)
    assert (config.train.batch_size, config.train.compile) == (1024, False)
    assert (config.data.dense, config.model.top) == (["a", "007"], [32])
    assert config.features["user_id"].separator == "|"
    assert config.run.dir == "2026: a=b #1"


def test_null_and_empty_sections_mean_the_default(load):
    assert load("train.epochs=null", text=MINIMAL + "train: {epochs: 5}\nmodel:\n") == load()


def test_null_takes_a_feature_away():
    config = load_config("quickstart", ["features.site=null", "tables.site=null"])
    assert list(config.features) == ["user", "item", "tags"]


def test_names_that_yaml_would_take_for_other_things_stay_names(load):
    text = MINIMAL + "  no: {table: user}\n  010: {table: user}\n  geo.city: {table: user}\n"
    config = load("features.geo.city.pooling=mean", text=text)
    assert list(config.features) == ["user_id", "no", "010", "geo.city"]
    assert config.features["geo.city"].pooling == "mean"


def test_an_override_leaves_a_sections_aliases_alone():
    tables = load_config("criteo_kaggle", ["tables.C1.dim=4"]).tables
    assert (tables["C1"].dim, tables["C2"].dim) == (4, 16)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads_the_same(load, encoding):
    assert load(text=MINIMAL.replace("\n", "\r\n").encode(encoding)) == load()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "train.batchsize=8",
            "train.batchsize is not a config key. Did you mean train.batch_size?",
        ),
        ("trian.epochs=2", "Did you mean train?"),
        ("tables.user.dims=4", "Did you mean tables.user.dim?"),
        ("model.cross_layer=1", "Did you mean model.cross_layers?"),
        ("epochs=2", "Did you mean train.epochs?"),
        ("train.lr=1", "Did you mean tables.*.lr or optimizer.sparse.lr or optimizer.dense.lr?"),
        ("tables.user.sharding=rowwise", "Did you mean 'row_wise'?"),
        ("model.name=dcnv2", "model.name: 'dcnv2' is not a choice. Did you mean 'dcn_v2'?"),
        ("model={name: dlrm, cross_rank: 8}", "model.cross_rank is not a config key of dlrm"),
        ("features.user_id.table=users", "there is no table 'users'. Did you mean 'user'?"),
        ("tables.item={rows: 1, dim: 1}", "tables.item: no feature uses it"),
        ("tables.user.rows=0", "tables.user.rows: input should be greater than 0"),
        ("tables.user.rows=200.000", "tables.user.rows: 200.000 is ambiguous"),
        ("features.user_id={table: user, separator: ~}", "separator is empty"),
        ("features.user_id.separator=\u201c|\u201d", "curly quotes"),
        ("features.user_id=null", "features: "),
        ("tables.user.dim=1.5", "tables.user.dim: input should be a valid integer"),
        (
            "tables.user={rows: 9, dim: 8, sharding: data_parallel, exchange: rows}",
            "tables.user: a data_parallel table is whole on every worker",
        ),
        (
            "features.user_id={table: user, weights: w, weight_separator: ':'}",
            "features.user_id: weights and weight_separator both",
        ),
        ("tables.user.dim=2049", "less than or equal to 2048"),
        ("optimizer.sparse.lr=nan", "optimizer.sparse.lr: input should be a finite number"),
        ("data.label=null", "data.label is missing"),
        ("data.train=null", "data.train is missing"),
        ("data.dense=Label", "gives the answer away"),
        ("data.dense=[a, a]", "names 'a' twice"),
        ("train=3", "train should hold `key: value` pairs"),
        ("train.eval_every_steps=5", "Set data.valid"),
        ("train.semi_sync.delay_dense=true", "no effect under the sync pipeline"),
        ("train.semi_sync.warmup_steps=-1", "greater than or equal to 0"),
        ("train.pipeline=semi-sync", "'semi_sync'"),
        ("run.dir=gs://bucket/run", "a URI such as s3://BUCKET/FOLDER"),
        ("run.dir=s3:/bucket/run", "a URI such as s3://BUCKET/FOLDER"),
        ("run.dir=s3://bucket/run?scheme=http", "as AWS_ENDPOINT_URL"),
        ("run.init_from=s3://key:secret@bucket/run", "move the URI's password"),
        ("storage.dir=s3://bucket/rows", "not a URI"),
        ("cluster={workers: 2, min_workers: 3}", "at most cluster.workers"),
        ("model.name=din", "din attends over a sequence, and no feature is one"),
        ("model={name: dlrm, experts: 2}", "Choose from 'name', 'bottom', 'top', 'dropout'."),
        ("model.name=Ranker", "Your own class is written package.module:Class"),
        ("model=din", "model should hold `key: value` pairs"),
        ("model={name: transformer, heads: 3}", "model.heads: it must divide model.width"),
        ("model.dropout=1", "model.dropout: input should be less than 1"),
        ("features.user_id.pooling=sequence", "features.user_id.max_length: a sequence keeps only"),
        ("features.user_id.weights=label", "gives the answer away"),
        ("data.label=[a, a]", "data.label names 'a' twice"),
        ("data.label=[]", "data.label: "),
        ("data.label_weights.lable=2", "'lable' is not a label. Did you mean 'label'?"),
        ("data.label_weights.label=0", "nothing would be learnt"),
        ("train.early_stopping.patience=2", "Set data.valid"),
        ("checkpoint.best=gauc", "Set data.group"),
        ("optimizer.dense.schedule.decay_steps=9", "no effect without a decay"),
        ("optimizer.dense.warmup_steps=9", "optimizer.dense.schedule.warmup_steps"),
        ("optimizer.sparse.weight_decay=1", "Did you mean optimizer.dense.weight_decay?"),
        ("optimizer.sparse.stochastic_rounding=true", "no effect on fp32 tables"),
        ("train.epochs", "Write it as key.path=value"),
    ],
)
def test_a_mistake_names_its_key_and_the_remedy(load, override, message):
    with pytest.raises(UserError) as error:
        load(override)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["features.user_id=null"], "features.seen: din .* no pooled feature shares its table"),
        (["features.friend.table=user"], "features.seen: .* user_id and friend all share"),
        (["model.candidates.sen=user_id"], "'sen' is not a sequence feature. Did you mean 'seen'"),
        (["model.candidates.seen=user"], "'user' is not a pooled feature. Did you mean 'user_id'"),
        (["data.valid=v", "train.early_stopping={}", "checkpoint.best=none"], "Name a metric"),
    ],
)
def test_keys_that_do_not_go_together_are_named(load, overrides, message):
    din = "model.name=din", "features.seen={table: user, pooling: sequence, max_length: 5}"
    load(*din)
    with pytest.raises(UserError, match=message):
        load(*din, *overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            MINIMAL + "  user_id: {table: user}\n",
            "line 6 is not valid YAML: 'user_id' is given twice",
        ),
        (MINIMAL + "\ttrain: {}\n", "line 6 is not valid YAML"),
        (
            MINIMAL.replace("label:", "lable:"),
            "^data.lable is not a config key. Did you mean data.label.$",
        ),
        (
            MINIMAL + "    \n  tags:\n    table: user\n    separator: |\n",
            "in quotes if it is a sign",
        ),
        ("", "is not a config"),
        (b"data: caf\xe9", "Save it as UTF-8"),
        (MINIMAL + "#" * 2**20, "over 1 MiB"),
    ],
    ids=["repeat", "tab", "typo", "bar", "empty", "latin1", "huge"],
)
def test_a_broken_config_file_is_explained(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text=text)


def test_a_password_in_a_uri_is_refused_without_being_shown(load):
    with pytest.raises(UserError, match="password") as error:
        load("data.train=s3://me:hunter/2@bucket/train.parquet")
    assert "hunter" not in str(error.value)


def test_a_mistyped_recipe_gets_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'quickstart'"):
        load_config("quikstart")


def test_a_config_error_exits_2_before_torch_or_ray_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "launch", "train", "quickstart", "x=1"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 2
    assert "pydantic" in imported
    assert not {"torch", "ray", "pyarrow", "numpy"} & imported


def test_a_config_past_a_limit_is_refused(load):
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    with pytest.raises(UserError, match="aliases stand for over 1,000,000 values"):
        load(text=MINIMAL + "a0: &a0 x\n" + "".join(levels))
    for deep in ("[" * 40 + "]" * 40, "[" * 2000, "&a [*a]"):
        with pytest.raises(UserError, match="nested over 32 deep"):
            load(text=f"{MINIMAL}model: {deep}")


def test_the_config_reference_matches_the_config_types():
    page = (ROOT / "docs/reference/config.md").read_text()
    assert page == with_reference(page), "run `make docs`"
    assert "| `profile.steps` | integer, up to 1,000 | `20` | How many are traced. |" in page


@pytest.mark.parametrize(
    ("section", "variables", "words"),
    [
        ({"project": "ads/ctr"}, {}, "wandb.project: .* set wandb.entity=ads wandb.project=ctr"),
        ({"project": "x" * 129}, {}, "wandb.project: .* at most 128"),
        ({"project": "ctr #2", "mode": "offline"}, {}, "wandb.project: .* with a # in it"),
        ({"entity": "https://wandb.ai/ads"}, {}, "wandb.entity: .* Choose one without"),
        ({}, {"WANDB_PROJECT": "ads/ctr"}, "unset WANDB_PROJECT and set wandb.entity=ads"),
        ({}, {"WANDB_ENTITY": "ads?"}, "WANDB_ENTITY: "),
        ({}, {"WANDB_MODE": "ofline"}, "WANDB_MODE: .* Did you mean .?offline"),
        ({}, {"WANDB_TAGS": "a,,b"}, "WANDB_TAGS: "),
        ({}, {"WANDB_JOB_TYPE": "x" * 65}, "WANDB_JOB_TYPE: "),
    ],
)
def test_a_name_that_wandb_rejects_is_refused_unless_it_is_disabled(section, variables, words):
    stored = WandbConfig(**section)  # as a checkpoint may hold it
    with pytest.raises(UserError, match=words):
        stored.check(variables)
    stored.model_copy(update={"mode": "disabled"}).check(variables)


def test_a_project_is_refused_exactly_if_wandbs_client_would():
    import wandb

    def passes(check):
        with suppress(UserError, wandb.errors.UsageError):
            check()
            return True
        return False

    for name in ("x" * 128, "x" * 129, "é", *(f"a{sign}b" for sign in string.punctuation + " ")):
        ours = passes(partial(WandbConfig(project=name).check, {}))
        assert ours == passes(partial(wandb.Settings, project=name)), name


def test_wandbs_names_are_checked_as_the_config_is_loaded(load, monkeypatch):
    with pytest.raises(UserError, match=r"wandb\.entity=ads wandb\.project=ctr"):
        load("wandb.project=ads/ctr")
    monkeypatch.setenv("WANDB_ENTITY", "ads/ctr")
    with pytest.raises(UserError, match="WANDB_ENTITY"):
        load()
