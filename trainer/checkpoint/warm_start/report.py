"""Says what a warm start loads and what starts fresh, and refuses one that would load nothing."""

from collections.abc import Iterable, Iterator, Mapping

from trainer.checkpoint.contents import read_dense_file
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.warm_start.changes import ConfigChanges, Matched, dense_spans
from trainer.checkpoint.warm_start.weights import WeightMatch, layer_of
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.models.build import build_model, shapes_of


def describe_warm_start(config: Config, start: RestorePoint) -> list[str]:
    """Return the lines to print. Raise a `UserError` if no table and no layer would be loaded.

    This reads the checkpoint's dense file, as only that knows the shapes of a user's own model.
    """
    changes = ConfigChanges(start.config, config)
    saved = read_dense_file(start.folder, start.manifest.dense)
    match = WeightMatch(changes, saved, build_model(config.model_spec).state_dict(prefix="model/"))
    sections = {
        "Tables": _by_outcome(changes.tables, _resized_tables(changes)),
        "Features": _by_outcome(changes.features),
        "Dense columns": _by_outcome(changes.dense),
        "Labels": _by_outcome(changes.labels, _renamed_label(changes)),
        "Layers": _layers_by_outcome(match),
    }
    lines = []
    for title, outcomes in sections.items():
        parts = [f"{outcome} {', '.join(names)}" for outcome, names in outcomes.items() if names]
        if parts:
            lines.append(f"  {title}: {'; '.join(parts)}.")
    if not (changes.tables.kept or match.transfers):
        listed = "".join(f"{line}\n" for line in lines)
        raise UserError(
            f"run.init_from: nothing in the checkpoint of step {start.manifest.step} in "
            f"{start.folder} fits this run.\n{listed}Use the checkpoint's names and sizes, or "
            "remove run.init_from."
        )
    return lines + [f"Note: {note}." for note in _notes(changes, match, start)]


def _by_outcome(matched: Matched, remarks: Mapping[str, str] = {}) -> dict[str, list[str]]:
    return {
        "kept": _with_remarks(matched.kept, remarks),
        "fresh": _with_remarks(matched.fresh, matched.fresh),
        "dropped": matched.dropped,
    }


def _with_remarks(names: Iterable[str], remarks: Mapping[str, str]) -> list[str]:
    return [f"{name} ({remarks[name]})" if name in remarks else name for name in names]


def _resized_tables(changes: ConfigChanges) -> dict[str, str]:
    remarks = {}
    for name in changes.tables.kept:
        before = changes.saved.tables[name].rows
        after = changes.new.tables[name].rows
        if before and after and before != after:
            remarks[name] = f"{'grown' if after > before else 'cut'} from {before:,} rows"
    return remarks


def _renamed_label(changes: ConfigChanges) -> dict[str, str]:
    pairs = zip(changes.saved_labels, changes.saved.data.label, strict=True)
    return {name: f"it was {before}" for name, before in pairs if name != before}


def _layers_by_outcome(match: WeightMatch) -> dict[str, list[str]]:
    """Sort the layers' names. A dropped one has its name in the checkpoint."""
    found: dict[str, set[str]] = {}  # the outcomes of each layer's tensors
    for name in match.names:
        transfer = match.transfers.get(name)
        outcome = "fresh" if not transfer else "extended" if transfer.is_partial else "kept"
        found.setdefault(layer_of(name, match.names), set()).add(outcome)
    layers: dict[str, list[str]] = {"kept": [], "extended": [], "fresh": []}
    for layer, outcomes in found.items():
        layers[outcomes.pop() if len(outcomes) == 1 else "extended"].append(layer)
    used = {layer_of(transfer.source, match.saved_names) for transfer in match.transfers.values()}
    saved = dict.fromkeys(layer_of(name, match.saved_names) for name in match.saved_names)
    return layers | {"dropped": [x for x in saved if x not in used and x not in layers["fresh"]]}


def _notes(changes: ConfigChanges, match: WeightMatch, start: RestorePoint) -> Iterator[str]:
    """Yield what the user might not expect of the things that are kept."""
    saved = changes.saved
    new = changes.new
    for part in ("sparse", "dense"):
        if not start.keeps_state(new, part):
            yield f"optimizer.{part} is not the checkpoint's, so its state starts afresh"
    for name in changes.tables.kept:
        if saved.tables[name].init_scale != new.tables[name].init_scale:
            yield f"tables.{name}.init_scale has changed, and with it the rows not yet trained"
    for name in changes.features.kept:
        pooling = saved.features[name].pooling
        if pooling != new.features[name].pooling:
            yield f"features.{name}.pooling was {pooling} when its weights were trained"
    for name in changes.features.fresh:
        table = new.features[name].table
        if table in changes.tables.kept and not new.tables[table].init_scale:
            yield (
                f"features.{name} learns only if it has ids whose rows get trained otherwise, as "
                f"tables.{table}.init_scale is 0"
            )
    for name in changes.labels.kept:
        before = changes.saved_tasks[name]
        after = new.label_tasks[name]
        if (before.center, before.scale) != (after.center, after.scale):
            yield (
                f"tasks.{name} had the center {before.center:g} and the scale {before.scale:g}. "
                f"Its head now predicts around {after.center:g}, in units of {after.scale:g}"
            )
        if before.temperature != after.temperature:
            yield f"tasks.{name}.temperature was {before.temperature or 'unset'} in training so far"
        if added := [x for x in after.classes if x not in before.classes]:
            yield f"tasks.{name} has new classes, which start fresh: {', '.join(added):.200}"
    if match.is_by_name and match.transfers and _positions(saved) != _positions(new):
        yield (
            "the inputs or labels have changed, and your own model's weights go by name and shape "
            "alone. A kept layer that takes them by position may now get other ones"
        )


def _positions(config: Config) -> tuple[object, ...]:
    """Return what decides where a model finds each input, and where it puts each label's logit."""
    labels = config.data.label
    features = list(shapes_of(config.model_spec).features.items())
    tasks = [(task.kind, task.classes) for task in config.label_tasks.values()]
    return features, dense_spans(config.data), labels if labels[1:] else [], tasks
