"""The `tasks` section of the config, which says what kind of thing each label is."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trainer.core.errors import suggest
from trainer.core.section import Count, CountOrZero, Positive, Section, Text, listed

MAX_CLASSES = 1000  # each has a logit for every sample, and a column of scores
MAX_NEGATIVES = 2**17
MAX_TOP = 10_000  # items in one list of recommendations
DEFAULT_POWER = 1.5
USUAL_CUTOFF = 10  # the length of the list that a retrieval run is judged by, if it has that
POPULARITY = "popularity"  # the key of the baseline's metrics, among those of a retrieval task
SCORE_COLUMN = "score"  # every model's predictions have it, for the first label
# What a user's model may not call a metric of its own, as a regular expression.
RESERVED_METRICS = (
    r"(pr_|g)?auc|(log)?loss|normalized_entropy|calibration|accuracy|rmse|mae|deviance|mrr"
    r"|(hr|ndcg|recall|coverage)@\d+|popularity|target_(seen|unknown)_share"
    r"|rows|seconds|step|labels|unknown_share|slices|ids|importance"
)

_KEYS_OF_KINDS = {
    "soft": ("binary",),
    "negative_rate": ("binary",),
    "loss": ("regression",),
    "delta": ("regression",),
    "power": ("regression",),
    "center": ("regression",),
    "scale": ("regression",),
    "classes": ("multiclass",),
    "ndcg_at": ("binary", "regression"),
} | dict.fromkeys(
    [
        "items",
        "item_features",
        "history",
        "seen",
        "negatives",
        "in_batch",
        "logq",
        "temperature",
        "top",
    ],
    ("retrieval",),
)


def class_name(value: Any) -> str:
    """Return one spelling for a class, be it stored as text, an integer, a float or a boolean."""
    text = unicodedata.normalize("NFC", str(value).strip())
    if text.lower() in ("true", "false"):
        return text.lower()
    whole = re.fullmatch(r"(-?\d+)\.0+", text)
    text = whole[1] if whole else text
    return "0" if text == "-0" else text  # what rounding a small negative float gives


def are_integers(classes: Collection[str]) -> bool:
    return all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name) for name in classes)


def sorted_classes(classes: Collection[str]) -> list[str]:
    return sorted(classes, key=int) if are_integers(classes) else sorted(classes)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


_Class = Annotated[
    Text, BeforeValidator(lambda x: class_name(x) if isinstance(x, str | int | float) else x)
]
_Cutoffs = Annotated[
    list[Count], BeforeValidator(_as_list), AfterValidator(lambda x: sorted(set(x)))
]


class TaskConfig(Section):
    """What one label holds, and how the model is trained to predict it."""

    kind: Literal["binary", "regression", "multiclass", "retrieval"] = "binary"
    """Its `score` is a probability, a value, or a class. Under
    [`retrieval`](../guides/retrieval.md), the label is an item to find among all."""
    missing: Literal["refuse", "skip"] = "refuse"
    """For rows without this label. Skipped ones count in neither its loss nor its metrics."""
    soft: bool = False
    """Binary: the label may be any number from 0 to 1."""
    negative_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """Binary: the share of the negatives that the training files
    [have kept](../guides/tasks.md#downsampled-negatives). Scores are corrected for it."""
    loss: Literal["squared", "huber", "poisson", "tweedie"] = "squared"
    """Regression: the [loss](../guides/tasks.md#regression)."""
    delta: Positive | None = None
    """Huber: the error, in the label's units, beyond which the loss is linear. If unset,
    `scale`."""
    power: Annotated[float, Field(gt=1, lt=2)] | None = None
    """Tweedie: its power, between 1 and 2. If unset, 1.5."""
    center: float | None = None
    """Regression: the value that an output of 0 stands for. If unset, the training labels' mean."""
    scale: Positive | None = None
    """Regression: the unit in which errors are trained. If unset, their standard deviation."""
    classes: Annotated[list[_Class], Field(max_length=MAX_CLASSES)] = []
    """Multiclass: all classes, at most 1,000. If unset, those of the training files, sorted."""
    ndcg_at: _Cutoffs = [10]
    """With `data.group`, each k for which NDCG@k is reported."""
    items: Annotated[list[Text], BeforeValidator(listed)] = []
    """Retrieval: the files of the catalogue, with a row for each item. If unset, it has the items
    of the training files."""
    item_features: Annotated[list[Text], BeforeValidator(listed)] = []
    """Retrieval: the features and dense columns that describe the item, beside its id. All others
    describe the query."""
    history: Text | None = None
    """Retrieval: the sequence feature of which every item is predicted from those before it. If
    unset, `sasrec` and `hstu` take the one that shares the label's table."""
    seen: Text | None = None
    """Retrieval: the column of the items that a user has seen, which are left out of their list. If
    unset, the whole column of the query's feature that shares the label's table. `none`: none."""
    negatives: Annotated[CountOrZero, Field(le=MAX_NEGATIVES)] = 1024
    """Retrieval: the items that a step draws evenly from the catalogue. With as many as that has,
    the loss is the full softmax."""
    in_batch: bool = True
    """Retrieval: the labels of the global batch are negatives too."""
    logq: bool = True
    """Retrieval: correct each negative's score for how likely it was to be drawn."""
    temperature: Positive | None = None
    """Retrieval: a score is the cosine divided by this. If unset, it is the dot product."""
    top: Annotated[_Cutoffs, Field(min_length=1)] = [10, 100]
    """Retrieval: each k for which the metrics of the top k are reported, up to 10,000."""

    @model_validator(mode="before")
    @classmethod
    def _without_weight(cls, values: Any) -> Any:
        if isinstance(values, dict) and "weight" in values:
            raise ValueError("its weight in the loss belongs under data.label_weights.")
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, kinds in _KEYS_OF_KINDS.items():
            if (
                self.kind not in kinds
                and getattr(self, key) != TaskConfig.model_fields[key].default
            ):
                raise ValueError(f"{key} is for the kind {kinds[0]}. Set that, or remove {key}.")
        for key, loss in (("delta", "huber"), ("power", "tweedie")):
            if getattr(self, key) and self.loss != loss:
                raise ValueError(f"{key} is for the loss {loss}. Set that, or remove {key}.")
        if self.has_log_link and self.center is not None and self.center <= 0:
            raise ValueError(f"center must be above 0, as all predictions under {self.loss} are.")
        if len(self.classes) == 1 or len(set(self.classes)) < len(self.classes):
            raise ValueError("classes must name two or more, each once.")
        if self.kind == "retrieval" and self.missing == "skip":
            raise ValueError("every row needs its item. Leave the others out with data.where.")
        if not (self.negatives or self.in_batch):
            raise ValueError("it has no negatives at all. Set negatives, or in_batch.")
        if self.top[-1] > MAX_TOP:
            raise ValueError(f"top may be at most {MAX_TOP:,}.")
        return self

    @property
    def has_log_link(self) -> bool:
        """Whether the model predicts the logarithm of the label's mean."""
        return self.loss in ("poisson", "tweedie")

    @property
    def unfitted(self) -> list[str]:
        """The keys that are yet to be measured on the training labels."""
        keys = {"regression": ["center", "scale"], "multiclass": ["classes"]}
        return [key for key in keys.get(self.kind, []) if getattr(self, key) in (None, [])]

    def metrics(self) -> list[str]:
        """Return the metrics that may choose the best checkpoint. The first is the default."""
        if self.kind == "multiclass":
            return ["logloss", "accuracy"]
        if self.kind == "retrieval":
            cutoffs = sorted(self.top, key=lambda k: k != USUAL_CUTOFF)
            return [f"{name}@{k}" for k in cutoffs for name in ("ndcg", "hr", "recall")] + ["mrr"]
        by_group = [f"ndcg@{k}" for k in self.ndcg_at]
        if self.kind == "regression":
            return ["rmse", "mae", *["deviance"] * self.has_log_link, *by_group]
        return ["auc", "pr_auc", "logloss", "normalized_entropy", "accuracy", "gauc", *by_group]


def score_column(label: str, of_class: str | None = None) -> str:
    """Return the name of the column with a label's score, or with the probability of a class."""
    return "_".join(filter(None, [SCORE_COLUMN, label, of_class]))


def check_tasks(tasks: Mapping[str, TaskConfig], labels: Sequence[str]) -> None:
    """Raise a `ValueError` for the task of no label, and for score columns of one name."""
    columns = {score_column(label) for label in labels}
    for label, task in tasks.items():
        if label not in labels:
            raise ValueError(f"tasks: {label!r} is not in data.label. {suggest(label, labels)}")
        own = {score_column(label, name) for name in task.classes}
        if shared := own & columns:
            raise ValueError(
                f"tasks.{label}: the scores of a class would be named {min(shared)}, as those of "
                "another label are. Rename a label."
            )
        columns |= own


def check_best(best: str, tasks: Mapping[str, TaskConfig]) -> None:
    """Raise a `ValueError` unless `checkpoint.best` names a metric of one of these labels."""
    if best == "none" or best.startswith(("min:", "max:")):  # the model's trial checks those
        return
    label, metric, _ = best_key(best)
    if label and label not in tasks:
        raise ValueError(f"checkpoint.best: {label!r} is not a label. {suggest(label, tasks)}")
    label = label or next(iter(tasks))
    if metric not in tasks[label].metrics():
        raise ValueError(
            f"checkpoint.best: {metric!r:.60} is not a metric of the {tasks[label].kind} label "
            f"{label!r}. {suggest(metric, tasks[label].metrics())} Another label's is written "
            "LABEL/METRIC, and your own model's min:NAME or max:NAME."
        )


def best_key(best: str) -> tuple[str, str, int]:
    """Split `checkpoint.best` into its label or "", its metric, and 1 if higher is better or -1."""
    if best.startswith(("min:", "max:")):
        return "", best[4:], 1 if best.startswith("max:") else -1
    label, _, metric = best.rpartition("/")
    return label, metric, direction_of(metric)


def direction_of(metric: str) -> int:
    """Return 1 if a higher value is better, -1 if a lower one is, and 0 for any other metric."""
    if metric in ("logloss", "normalized_entropy", "rmse", "mae", "deviance"):
        return -1
    return 1 if re.fullmatch(r"(pr_|g)?auc|accuracy|mrr|(ndcg|hr|recall)@\d+", metric) else 0


def metric_value(metrics: Mapping[str, Any], best: str) -> float | None:
    """Return what `checkpoint.best` names among an evaluation's metrics, if it is defined."""
    label, metric, _ = best_key(best)
    value: float | None = metrics.get("labels", {}).get(label, metrics).get(metric)
    return value


def is_by_group(best: str) -> bool:
    """Return whether the metric that `checkpoint.best` names depends on `data.group`."""
    _, metric, _ = best_key(best)
    return metric == "gauc" or metric.startswith("ndcg@")
