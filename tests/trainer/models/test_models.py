from itertools import combinations
from unittest.mock import patch

import pytest
import torch
from pydantic import TypeAdapter

from tests.support.runs import assert_matches_plain, assert_resumes_exactly
from tests.support.samples import MIXED, RANKERS, SEQUENCE, click_config, sharded
from trainer.models.build import BUILT_IN, blank_batch, build_model, forward, shapes_of
from trainer.models.config import ModelConfig
from trainer.models.interface import Shapes, as_inputs

LENGTHS = torch.tensor([3, 0, 1, 2, 3])
HISTORY = {"item": (4,), "history": (3, 4), "user": (6,)}


def built(name, features, dense=2, labels=("a",), **options):
    """Return a model, and five random samples for it. `item` and `history` share a table."""
    torch.manual_seed(0)
    tables = {feature: feature.replace("history", "item") for feature in features}
    shapes = Shapes(dense, features, tables, labels)
    model = BUILT_IN[name](
        shapes, TypeAdapter(ModelConfig).validate_python({"name": name} | options)
    )
    real = (torch.arange(3) < LENGTHS[:, None])[:, :, None]
    sequences = [(torch.randn(5, *s) * real).requires_grad_() for s in shapes.sequences.values()]
    pooled = torch.randn(5, shapes.pooled, requires_grad=True)
    rest = sequences + [LENGTHS] * len(sequences)
    return model, as_inputs(shapes, torch.randn(5, dense), pooled, rest)


def test_dcn_v2_crosses_as_in_the_paper():
    model, inputs = built("dcn_v2", {"a": (4,), "b": (1,)}, cross_rank=2, bottom=[3])
    x = x0 = torch.cat([model.bottom(inputs.dense), inputs.pooled], dim=1)
    for v, u in model.cross:
        x = x0 * (x @ (u.weight @ v.weight).T + u.bias) + x
    torch.testing.assert_close(model(inputs), model.top(x))


def test_dlrm_takes_each_pairs_dot_product_once():
    model, inputs = built("dlrm", {"a": (4,), "b": (4,)}, bottom=[4])
    d, (a, b) = model.bottom(inputs.dense), inputs.features.values()
    products = torch.stack([(d * a).sum(1), (d * b).sum(1), (a * b).sum(1)], dim=1)
    torch.testing.assert_close(model(inputs), model.top(torch.cat([d, products], dim=1)))


def test_deepfm_adds_a_linear_term_and_all_dot_products_to_the_mlp():
    model, inputs = built("deepfm", {"a": (4,), "b": (4,), "c": (4,)}, dense=0)
    pairs = sum((a * b).sum(1, keepdim=True) for a, b in combinations(inputs.features.values(), 2))
    x = inputs.pooled
    torch.testing.assert_close(model(inputs), model.top(x) + x @ model.linear.weight.T + pairs)


def test_mmoe_gives_each_label_its_own_gate_and_tower():
    model, inputs = built("mmoe", {"a": (4,)}, dense=0, labels=("a", "b"), experts=3)
    x, logits = inputs.pooled, model(inputs)
    for label, (tower, gate) in enumerate(
        zip(model.towers, model.gates.weight.chunk(2), strict=True)
    ):
        shares = (x @ gate.T).softmax(dim=1)
        mixed = sum(shares[:, [n]] * expert(x) for n, expert in enumerate(model.experts))
        torch.testing.assert_close(logits[:, [label]], tower(mixed))


@pytest.mark.parametrize("softmax", [False, True])
def test_din_weighs_each_item_by_an_mlp_over_it_and_the_candidate(softmax):
    model, inputs = built("din", HISTORY, softmax=softmax)
    (unit,), candidates, histories = model.interests, *map(inputs.features.get, ("item", "history"))
    found = unit(inputs.jagged["history"], candidates)
    for q, history, length, interest in zip(candidates, histories, LENGTHS, found, strict=True):
        k = history[:length]
        scores = unit.last(unit.hidden(unit.first(torch.cat([q.expand_as(k), k, q * k], 1)).relu()))
        torch.testing.assert_close(
            interest, ((scores.softmax(0) if softmax else scores) * k).sum(0)
        )


@pytest.mark.parametrize("name", ["din", "transformer"])
@pytest.mark.parametrize("lengths", [[4, 0, 1, 2, 4], [0] * 5, [4] * 5])
def test_a_cpu_scores_the_same_in_pieces_and_without_spare_tokens(name, lengths):
    spec = click_config("unused", model={"name": name}, features=SEQUENCE).model_spec
    model, shapes = build_model(spec).eval(), shapes_of(spec)
    dense, pooled, history, _ = (x.float().normal_() for x in blank_batch(shapes, 5))
    rest = history, torch.tensor(lengths)
    with patch("trainer.models.build.CACHED_TOKENS", 2):
        found = forward(model, spec, shapes, torch.float32, dense, pooled, *rest)
    torch.testing.assert_close(found, model(as_inputs(shapes, dense, pooled, rest)))


def test_the_transformer_equals_torchs_own_encoder_on_each_history_without_its_padding():
    model, inputs = built("transformer", HISTORY, width=4)
    (summary,), layers = model.summaries, []
    for block in summary.blocks:
        layers.append(
            layer := torch.nn.TransformerEncoderLayer(4, 2, 16, 0, "gelu", norm_first=True)
        )
        layer.self_attn.in_proj_weight.data = torch.cat(
            [block.query.weight, block.key_value.weight]
        )
        layer.self_attn.in_proj_bias.data = torch.cat([block.query.bias, torch.zeros(8)])
        layer.self_attn.out_proj, layer.norm1 = block.out, block.norm
        layer.norm2, layer.linear1, _, layer.linear2 = block.feed_forward
    candidates, histories = inputs.features["item"], inputs.features["history"]
    found = summary(inputs.jagged["history"], candidates, None)
    for q, history, length, ours in zip(candidates, histories, LENGTHS, found, strict=True):
        items = history[:length] + summary.ages[:length].flip(0)
        tokens = torch.nn.Sequential(*layers)(torch.cat([(summary.first + q)[None], items]))
        torch.testing.assert_close(ours, summary.norm(tokens[0]))


@pytest.mark.parametrize("name", ["dlrm", "dcn_v2", "deepfm", "mmoe"])
def test_a_model_without_attention_takes_a_sequences_mean(name):
    model, inputs = built(name, HISTORY)
    mean = inputs.features["history"].sum(1) / LENGTHS.clamp(min=1)[:, None]
    pooled = torch.cat([inputs.features["item"], mean, inputs.features["user"]], dim=1)
    shapes = Shapes(2, HISTORY | {"history": (4,)}, {}, ("a",))
    torch.testing.assert_close(model(inputs), model(as_inputs(shapes, inputs.dense, pooled, [])))


@pytest.mark.parametrize("name", RANKERS)
@pytest.mark.parametrize(("dense", "labels"), [(3, ("a", "b")), (0, ("a",))])
def test_every_input_and_weight_gets_a_gradient_whatever_the_widths(name, dense, labels):
    options = {"candidates": {"tags": "user"}, "dropout": 0} if name in ("din", "hstu") else {}
    features = HISTORY | {"flag": (1,), "tags": (3, 5)}
    model, inputs = built(name, features, dense, labels, **options)
    logits = model(inputs)
    logits.sum().backward()
    assert logits.shape == (5, len(labels))
    assert inputs.pooled.grad.abs().sum(0).all()
    assert all(inputs.features[name].grad.abs().sum(0).all() for name in inputs.lengths)
    assert all(weights.grad.any() for weights in model.parameters())


@pytest.mark.parametrize("name", RANKERS)
def test_every_model_matches_its_plain_run_and_resumes_exactly(one_or_two, clicks_file, name):
    changes = {"tables": sharded(*MIXED[::-1]), "data": {"label": ["label", "liked"]}}
    config = click_config(clicks_file, model={"name": name}, features=SEQUENCE, **changes)
    assert_matches_plain(assert_resumes_exactly(*one_or_two, config, 7, 20), config, 20)
