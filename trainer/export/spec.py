"""The part of `spec.json` that says how raw columns become inputs, and logits become scores."""

from collections.abc import Collection
from typing import Any

from trainer.checkpoint.reader import CheckpointReader
from trainer.core import hashing
from trainer.core.schema import NONE, FeatureConfig
from trainer.data.transforms.normalize import LIMIT
from trainer.inference.inputs.reading import for_prediction, for_recommendation
from trainer.tasks.build import build_task


def input_spec(saved: CheckpointReader) -> dict[str, Any]:
    """Return all entries but those that describe the files."""
    config = saved.config
    retrieval = config.retrieval
    of_items = retrieval.item_features if retrieval else ()
    features = [
        feature_spec(name, x) for name, x in config.features.items() if name not in of_items
    ]
    dense = _dense(saved, retrieval.item_dense if retrieval else ())
    vectors = dense["vectors"]
    # Format 2 is declared only where it is needed, so that servers for format 1 keep working.
    has_notation = any(f["padding"] or f["weight_separator"] or f.get("times") for f in features)
    outputs = build_task(config).export_spec()
    needs_format_2 = vectors or has_notation or config.input_schema.keyed or "tasks" in outputs
    # Only what the model's inputs need. A label's expression, and `where`, stay behind.
    encoder = for_recommendation(saved, include_seen=False) if retrieval else for_prediction(saved)
    query = encoder.query
    return {
        "format": 2 if needs_format_2 or config.data_spec.computes_columns else 1,
        "step": saved.manifest.step,
        **outputs,
        "derive": query.expressions,
        "types": {name: kind for name in query.inputs if (kind := query.type_of(name))},
        "dense": dense,
        "features": features,
        "lists": [name for name in saved.manifest.lists if name not in of_items],
        "signs_in_ids": {k: v for k, v in saved.manifest.signs_in_ids.items() if k not in of_items},
        "optional": config.data.optional,
        "gpu_precision": "bf16" if config.train.uses_bf16(on_gpu=True) else "fp32",
        # In hexadecimal, as many readers of JSON would round them.
        "hash": {
            "golden": hex(hashing.GOLDEN),
            "rounds": [[shift, hex(multiplier)] for shift, multiplier in hashing.MIX_ROUNDS],
            "last_shift": hashing.MIX_LAST_SHIFT,
        },
    }


def _dense(saved: CheckpointReader, left_out: Collection[str]) -> dict[str, Any]:
    """Return the spec's entry for the dense columns, less those that are `left_out`."""
    data = saved.config.data
    scaling = saved.manifest.scaling
    kept = {name: n for n, name in enumerate(data.dense) if name not in left_out}
    standard = scaling and {
        "mean": [scaling.mean[n] for n in kept.values()],
        "std": [scaling.std[n] for n in kept.values()],
        "limit": LIMIT,
    }
    vectors = {name: width for name, width in data.vector_widths.items() if name in kept}
    return {"columns": [*kept], "vectors": vectors, "scaling": standard}


def feature_spec(name: str, feature: FeatureConfig) -> dict[str, Any]:
    """Return a feature's entry in the spec, which has null where the config says `none`."""
    resolved = {
        "column": feature.column_or(name),
        "buckets": feature.bucket_count,
        "separator": feature.list_separator,
        "padding": feature.padding_id,
        "weight_separator": feature.pair_separator,
    }
    entry = feature.model_dump()
    declared = [key for key in ("separator", "padding", "weight_separator") if entry[key] == NONE]
    return {"name": name} | entry | resolved | ({"declared_none": declared} if declared else {})
