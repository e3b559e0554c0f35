import subprocess
import sys
from shutil import copyfile

import cloudpickle
import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.support.samples import UNPOOLED, batch_of, click_config, clicks
from trainer.data.records.collation import Collator
from trainer.data.records.records import Records
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import Scaling
from trainer.runtime import pointers

DATA = {"label": ["label", "liked"], "sample_weight": "importance", "group": "user"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def encoded(encoder, raw):
    return encoder.encode(raw, encoder.locate(raw.column_names, ""), "", 0)


@pytest.fixture(params=[50, 2**40], ids=["int32", "int64"])
def encoder(request):
    tables = {"item": {"rows": request.param}}
    config = click_config("clicks.parquet", features=UNPOOLED, data=DATA, tables=tables)
    return Encoder.of(config.data_spec)


@pytest.mark.parametrize(("rows", "size"), [(0, 2), (1, 2), (200, 200), (131, 140)])
def test_a_batch_has_the_plain_samples_by_feature_and_then_padding(encoder, rows, size):
    raw = clicks(200).to_batches()[0][:rows]
    samples = encoded(encoder, raw).to_pydict()
    batch = batch_of(encoder, encoded(encoder.packing(), raw), size)
    padding = [0] * (size - rows)
    bags = [samples[f"bags{n}"] for n in range(5)]
    assert batch.ids.tolist() == [row for feature in bags for bag in feature for row in bag]
    assert batch.lengths.tolist() == [[*map(len, feature), *padding] for feature in bags]
    assert batch.counts.tolist() == batch.lengths.sum(1).tolist()
    assert batch.id_weights.tolist() == [weight for bag in samples["weights2"] for weight in bag]
    assert batch.labels.T.tolist() == [samples[f"label{n}"] + padding for n in range(2)]
    assert batch.sample_weights.tolist() == samples["sample_weight"] + padding
    assert batch.groups.tolist() == samples["group"]
    prices = np.nan_to_num(samples["dense0"] + padding).astype(np.float32)
    assert batch.dense[:, 0].tolist() == prices.tolist()
    assert batch.real == rows


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_comes_to_a_device_whole_and_in_one_buffer(encoder, device):
    batch = batch_of(encoder, encoded(encoder.packing(), clicks(77).to_batches()[0]), 80)
    layout = batch.layout.with_room_for(1000, 700)
    buffer = batch.copied_to(torch.device(device), layout)
    there = layout.views(buffer)
    assert [len(tensor) for tensor in there[-2:]] == [1000, 700]
    for tensor, name in zip(there, layout.parts, strict=True):
        original = getattr(batch, name)
        assert torch.equal(tensor[: len(original)].cpu(), original)
        assert tensor.is_contiguous()
        assert tensor.data_ptr() % 16 == 0
        assert tensor.untyped_storage().data_ptr() == buffer.data_ptr()
    assert buffer.data_ptr() != batch.buffer.data_ptr()


@pytest.mark.parametrize("device", DEVICES)
def test_batches_that_are_collated_together_equal_those_collated_alone(encoder, device):
    samples = encoded(encoder.packing(), clicks(200).to_batches()[0])
    counts = [70, 0, 129, 1]
    collator = Collator(encoder.layout, None, pinned=device == "cuda")
    batches = collator(Records.of(samples["record"]), counts, 80)
    for batch, count, stop in zip(batches, counts, np.cumsum(counts), strict=True):
        alone = batch_of(encoder, samples[stop - count : stop], 80)
        there = batch.cloned()
        assert there.buffer.is_pinned() == batch.buffer.is_pinned() == (device == "cuda")
        assert len(batch.buffer) == len(alone.buffer)
        assert there.real == alone.real
        for name in (*batch.layout.parts, "counts", "groups"):
            assert torch.equal(getattr(there, name).cpu(), getattr(alone, name)), name


@pytest.mark.parametrize("center", [0, 1e-300, 1e-9, 0.41, 1, 1.7e9, 1e300, -3.5])
def test_the_logarithm_has_the_precision_of_float64(center):
    """So small a deviation lets float32 show the logarithm's last digits."""
    values = center * (1 + np.linspace(-1e-9, 1e-9, 101))
    logs = np.copysign(np.log1p(np.abs(values)), values)
    scaling = Scaling([logs[50]], [np.ptp(logs) or 1])
    encoder = Encoder((), ("x",), ()).packing()
    batch = batch_of(encoder, encoded(encoder, pa.record_batch({"x": values})), scaling=scaling)
    expected = (logs - scaling.mean) / scaling.std
    last_digits = 4 * np.spacing(np.abs(logs)).max() / scaling.std[0]
    np.testing.assert_allclose(batch.dense[:, 0], expected, atol=last_digits + 1e-7, rtol=0)


def test_a_kernel_is_compiled_again_when_a_file_that_it_calls_has_changed(tmp_path):
    copyfile(pointers.__file__, tmp_path / "pointers.py")
    (tmp_path / "caller.py").write_text(
        "from pointers import kernel\nfrom called import value\n"
        "@kernel\ndef call(): return value()\nprint(call())"
    )
    for value in ("1", "22"):
        called = f"from pointers import compiled\n@compiled\ndef value(): return {value}"
        (tmp_path / "called.py").write_text(called)
        printed = subprocess.check_output([sys.executable, tmp_path / "caller.py"], text=True)
        assert printed.strip() == value
        assert list(tmp_path.rglob("caller.*.nbi"))


def test_records_are_sent_without_any_code():
    """Ray uses cloudpickle, and threads that pickle a kernel at once trip over each other."""
    array = pa.array([b"abcd", b"efghijkl"], pa.large_binary())
    sent = cloudpickle.dumps(Records.of(array))
    assert b"numba" not in sent
    assert cloudpickle.loads(sent).copied() == array
