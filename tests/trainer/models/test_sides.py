"""A retrieval config's mistakes, each of which gets a message that names its cause."""

from pathlib import Path

import pytest
from pydantic import ValidationError

from tests.support.retrieval import retrieval_config
from tests.support.samples import found
from trainer.core.errors import UserError

FOLDER = Path("unread")
SEQUENCE = {"table": "item", "pooling": "sequence", "max_length": 5}


def task(**keys):
    return {"tasks": {"item": keys}}


def features(**named):
    return {"features": named}


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("dlrm", {}, "dlrm ranks given candidates"),
        ("sasrec", {"data": {"label": ["item", "liked"]}}, "its run's only one"),
        ("sasrec", features(item={"column": "sku"}), "no feature reads the item's id"),
        ("sasrec", features(item={"separator": "|"}), "the label is a single id"),
        ("sasrec", features(history={"pooling": "mean"}), "reads a history of items"),
        ("sasrec", features(clicks=SEQUENCE), "history and clicks all share"),
        ("sasrec", task(history="histroy"), "Did you mean 'history'"),
        ("sasrec", task(item_features=["hour"]), "have only their ids"),
        ("sasrec", task(seen="Item"), "it cannot be the label"),
        ("sasrec", {"model": {"heads": 3}}, "must divide the width, which is 8"),
        ("sasrec", {"checkpoint": {"best": "hr@20000"}}, "at most 10,000 items"),
        ("hstu", {"model": {"top": [7]}}, "model.top: hstu has it only when it ranks"),
        ("two_tower", task(history="history"), "two_tower predicts only the label"),
        ("two_tower", task(item_features=["genre"]), "Did you mean 'genres'"),
        ("two_tower", features(clicks=SEQUENCE), "history and clicks all hold items"),
        (
            "two_tower",
            task(item_features=["history", "user", "genres", "price", "hour"]),
            "no input describes the query",
        ),
        (
            "two_tower",
            features(history={"actions": "genres"}, genres=SEQUENCE | {"table": "genre"}),
            "Name both, or neither",
        ),
        # Each of these would give the answer away.
        ("sasrec", features(user={"column": "ITEM"}), "'user' reads the item's column 'ITEM'"),
        ("two_tower", features(user={"column": "genres"}), "reads the item's column 'genres'"),
        ("two_tower", features(user={"weights": "price"}), "reads the item's column 'price'"),
        ("sasrec", features(user={"column": "history"}), "features.user: it reads all of"),
    ],
)
def test_mistake_is_named(model, changes, message):
    with pytest.raises(ValidationError, match=message):
        retrieval_config(FOLDER, model, **changes)


@pytest.mark.parametrize(
    ("derive", "message"),
    [
        ({"hour": "twice / 2", "twice": "2 * Price"}, "derive.hour: .* the item's 'Price'"),
        ({"history": "list_append(history, item)"}, "derive.history: .* the item's 'item'"),
        ({"item": "history[-1]"}, "derive.item: the query reads all"),
    ],
)
def test_expression_that_gives_the_answer_away_is_refused(derive, message):
    with pytest.raises(UserError, match=message):
        found(retrieval_config(FOLDER, "two_tower", data={"derive": derive}))
