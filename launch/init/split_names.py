"""Which split a file's path names: train.csv, testRows.csv, validset/0.csv or split=test/0.csv."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import takewhile
from operator import and_

from trainer.core.errors import UserError

# "eval" and "holdout" may each stand for validation or for the test: see `_settled`.
_SPELLINGS = {
    "train": "training|train|trn",
    "valid": "validation|validate|valid|val|dev",
    "test": "testing|test|tst",
    "eval": "evaluation|eval",
    "holdout": "holdout|heldout",
}
_ANY = "|".join(_SPELLINGS.values())
# What is often joined to a split's name with nothing between, as in fulltrain or devset.
_FILLER = "(?:data|set|row|split|file|sample|example|log|part|df|full|final|my|new|all)s?"
_JOINED = re.compile(f"(?:{_FILLER}|[xy])?((?:{_ANY})+)(?:{_FILLER})*[xy]?")
# Hardly any other word begins as these do, whereas many end in "test" or begin with "val".
_LEADING = re.compile("(test(?!i[cfm]|ament|er|o[ns])|validation|holdout|heldout).*")
_SPLIT_KEYS = re.compile("(data_?)?(split|set|subset|fold|part|partition|stage|phase|usage)")
_FLAGS = {"1": True, "true": True, "0": False, "false": False}

REMEDY = (
    "Name the files one by one, without those in doubt, or rename them. Or give init one "
    "training file, and then set data.train, data.valid and data.test in the config."
)


def words_of(name: str) -> list[str]:
    """Split the name of a file or a column, in snake_case or camelCase, into lowercase words."""
    return [word.lower() for word in re.findall(r"[A-Z]?[^\W_A-Z\d]+|[A-Z]+(?![a-z])", name)]


def named_splits(paths: Sequence[str]) -> tuple[list[str | None], bool]:
    """Return "train", "valid", "test" or None for each absolute path, or refuse if in doubt.

    What all paths have in common tells none from another: neither a parent folder called test
    nor the "test" in ab_test_1.csv and ab_test_2.csv names a split. The second result says
    whether the files' own names have such a word.
    """
    parts = [path.split("/") for path in paths]
    levels = zip(*(path[:-1] for path in parts), strict=False)
    shared_folders = len([*takewhile(lambda names: len(set(names)) == 1, levels)])
    parts = [path[shared_folders:] for path in parts]
    reader = _NameReader({name for path in parts for name in path})
    found = [[*map(reader.in_folder, path[:-1]), reader.in_file(path[-1])] for path in parts]
    shared = reduce(and_, (Counter(x for name in path for x in name) for path in found))
    for split in sorted(shared.keys() - {"train"}):
        # Beside ab_test_log.csv, test.csv may well be the test, although both have the word.
        plain = [any(_is_only(name, split) for name in path) for path in parts]
        if any(plain) and not all(plain):
            raise UserError(
                f"DATA: by its name, {paths[plain.index(True)]} could be for {split} or for train, "
                f"as all other files have that word too. {REMEDY}"
            )
    splits = [_one_split(path, names, shared) for path, names in zip(paths, found, strict=True)]
    return _settled(splits), bool(shared.keys() - {"train"})


class _NameReader:
    """Finds the splits in one file's or folder's name, given the other names in the data."""

    def __init__(self, names: set[str]) -> None:
        # The text on either side of a split's name. Where "train" and another split have the same,
        # as in clickstrain and clickstest, both words name splits.
        around_train: set[tuple[str, str]] = set()
        around_others: set[tuple[str, str]] = set()
        words = {word for name in names for word in words_of(name)}
        for word in words:
            for match in re.finditer(_ANY, word):
                seen = around_train if _split_of(match[0]) == "train" else around_others
                seen.add(_around(match))
        self._paired = around_train & around_others
        # So does clickstest beside clicks. A short word would make latest a split beside la.
        self._paired |= {(word, "") for word in words if len(word) > 3} & around_others
        pairs = (name.split("=", 1) for name in names if "=" in name)
        self._keys_with_train = {key for key, value in pairs if "train" in self.in_file(value)}

    def in_folder(self, name: str) -> list[str]:
        """A name that may or may not be a split's gives two splits, so that it is refused."""
        key, is_partition, value = name.partition("=")
        if not is_partition:
            return self.in_file(name)
        flag = re.fullmatch(f"(?:is_?)?({_ANY})", key.lower())
        if flag and value.lower() in _FLAGS:
            return _flagged(_split_of(flag[1]), _FLAGS[value.lower()])
        if key in self._keys_with_train or _SPLIT_KEYS.fullmatch(key.lower()):
            return self.in_file(value)
        if re.fullmatch(_ANY, value.lower()):  # group=test may be one arm of an experiment
            return ["train", _split_of(value.lower())]
        return []

    def in_file(self, text: str) -> list[str]:
        """The second reading, which ignores case, finds the split in a name such as TESTset."""
        text = re.sub(r"(?i)(h[eo]ld)[ _-]?out", lambda match: f"{match[1]}out", text)
        by_case = [split for word in words_of(text) for split in self._in_word(word)]
        return by_case or [x for word in words_of(text.lower()) for x in self._in_word(word)]

    def _in_word(self, word: str) -> list[str]:
        if match := _JOINED.fullmatch(word) or _LEADING.fullmatch(word):
            return [_split_of(spelling) for spelling in re.findall(_ANY, match[1])]
        for match in re.finditer(_ANY, word):
            if _around(match) in self._paired:
                return [_split_of(match[0])]
        return []


def _around(match: re.Match[str]) -> tuple[str, str]:
    return match.string[: match.start()], match.string[match.end() :]


def _split_of(spelling: str) -> str:
    return next(split for split, known in _SPELLINGS.items() if spelling in known.split("|"))


def _is_only(name: str, split: str) -> bool:
    """Return whether a name says nothing but the split, as do test_2.csv and testRows."""
    match = _JOINED.fullmatch("".join(words_of(name.partition(".")[0])))
    return bool(match and re.fullmatch(_SPELLINGS[split], match[1]))


def _flagged(split: str, is_set: bool) -> list[str]:
    """Read a folder such as is_test=1 or is_train=false."""
    if split == "valid":  # is_valid=1 may as well mark the rows that passed a check
        return ["train", "valid"] if is_set else []
    if split == "train":
        return ["train" if is_set else "holdout"]
    return [split if is_set else "train"]


def _one_split(path: str, names: list[list[str]], shared: Counter[str]) -> str | None:
    """`names` has the splits that each of the path's folders names, and then those of the file."""
    own = Counter(split for name in names for split in name) - shared
    if len(own) > 1:
        innermost = next(filter(None, (own.keys() & name for name in reversed(names))))
        if len(innermost) == 1 and own.keys() - innermost == {"train"}:
            return innermost.pop()  # training_data/test.csv
        if own.keys() in ({"test", "holdout"}, {"test", "eval"}):
            return "test"
        if own.keys() in ({"valid", "holdout"}, {"valid", "eval"}):
            return "valid"
        raise UserError(
            f"DATA: by its name, {path} could be for {' or for '.join(sorted(own))}. {REMEDY}"
        )
    return next(iter(own), "train" if shared["train"] else None)


def _settled(splits: list[str | None]) -> list[str | None]:
    """Take "eval" for validation and "holdout" for the test, unless only the other is free."""
    for word, usual, other in (("eval", "valid", "test"), ("holdout", "test", "valid")):
        meant = other if usual in splits and other not in splits else usual
        splits = [meant if split == word else split for split in splits]
    return splits
