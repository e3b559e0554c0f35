"""Reads which split a file is for from its path, such as testRows.csv or split=valid/0.csv.

Training on the test set by mistake would go unnoticed, so a name with two meanings is refused.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import chain, takewhile
from operator import and_
from typing import NamedTuple

from trainer.core.errors import UserError

# "eval" and "holdout" may each stand for validation or for the test: see `_resolve_synonyms`.
_SPELLINGS = {
    "train": "training|train|trn",
    "valid": "validation|validate|valid|val|dev",
    "test": "testing|test|tst",
    "eval": "evaluation|eval",
    "holdout": "holdout|heldout",
}
_ANY_SPELLING = "|".join(_SPELLINGS.values())
# What is often joined to a split's name with nothing between, as in fulltrain or devset.
_FILLER = "(?:data|set|row|split|file|sample|example|log|part|df|full|final|my|new|all)s?"
_JOINED = re.compile(f"(?:{_FILLER}|[xy])?((?:{_ANY_SPELLING})+)(?:{_FILLER})*[xy]?")
# These name a split at the start of any word. Hardly another word begins as they do, whereas many
# end in "test" or begin with "val".
_LEADING = re.compile("(test(?!i[cfm]|ament|er|o[ns])|validation|holdout|heldout).*")
# The keys of partition folders, such as split=test, whose values name splits.
_SPLIT_KEYS = re.compile("(data_?)?(split|set|subset|fold|part|partition|stage|phase|usage)")
_FLAGS = {"1": True, "true": True, "0": False, "false": False}

REMEDY = (
    "Name the files one by one, without those in doubt, or rename them. Or give init one "
    "training file, and then set data.train, data.valid and data.test in the config."
)


class NamedSplits(NamedTuple):
    """What the paths of some files say of their splits."""

    splits: list[str | None]  # "train", "valid", "test" or None, for each path
    all_seem_held_out: bool  # every path has a word such as "test", which was therefore ignored


def words_of(name: str) -> list[str]:
    """Split the name of a file or a column, in snake_case or camelCase, into lowercase words."""
    return [word.lower() for word in re.findall(r"[A-Z]?[^\W_A-Z\d]+|[A-Z]+(?![a-z])", name)]


def named_splits(paths: Sequence[str]) -> NamedSplits:
    """Find the split that each absolute path names, and refuse a path that is in doubt.

    What all paths have in common tells none from another: neither a parent folder called test
    nor the "test" in ab_test_1.csv and ab_test_2.csv names a split.
    """
    parts = _below_common_folder(paths)
    reader = _NameReader({name for path in parts for name in path})
    found = [reader.in_path(path) for path in parts]
    counts = [Counter(chain.from_iterable(names)) for names in found]
    shared = reduce(and_, counts)  # how often each split is named in every one of the paths
    for split in sorted(shared.keys() - {"train"}):
        # Beside ab_test_log.csv, test.csv may well be the test, although both have the word.
        plain = [any(_is_only(name, split) for name in path) for path in parts]
        if any(plain) and not all(plain):
            raise UserError(
                f"DATA: by its name, {paths[plain.index(True)]} could be for {split} or for train, "
                f"as all other files have that word too. {REMEDY}"
            )
    splits = [_one_split(path, names, shared) for path, names in zip(paths, found, strict=True)]
    return NamedSplits(_resolve_synonyms(splits), bool(shared.keys() - {"train"}))


def _below_common_folder(paths: Sequence[str]) -> list[list[str]]:
    """Split each path into its names, without the leading folders that all paths share."""
    parts = [path.split("/") for path in paths]
    levels = zip(*(path[:-1] for path in parts), strict=False)
    common = list(takewhile(lambda names: len(set(names)) == 1, levels))
    return [path[len(common) :] for path in parts]


class _NameReader:
    """Finds the splits in one file's or folder's name, given the other names in the data."""

    def __init__(self, names: set[str]) -> None:
        # The text on either side of a split's name. Where "train" and another split have the same,
        # as in clickstrain and clickstest, both words name splits.
        around_train: set[tuple[str, str]] = set()
        around_others: set[tuple[str, str]] = set()
        words = {word for name in names for word in words_of(name)}
        for word in words:
            for match in re.finditer(_ANY_SPELLING, word):
                seen = around_train if _split_of(match[0]) == "train" else around_others
                seen.add(_around(match))
        self._paired = around_train & around_others
        # Beside clicks, clickstest names a split too. Short words do not count, or latest would
        # name one beside la.
        self._paired |= {(word, "") for word in words if len(word) > 3} & around_others
        pairs = (name.split("=", 1) for name in names if "=" in name)
        self._keys_with_train = {key for key, value in pairs if "train" in self.in_file(value)}

    def in_path(self, names: list[str]) -> list[list[str]]:
        """Return the splits that each of a path's folders names, and then those of its file."""
        *folders, file = names
        return [*map(self.in_folder, folders), self.in_file(file)]

    def in_folder(self, name: str) -> list[str]:
        """Return the splits that a folder names. A doubtful one gives two, and so is refused."""
        key, is_partition, value = name.partition("=")
        if not is_partition:
            return self.in_file(name)
        flag = re.fullmatch(f"(?:is_?)?({_ANY_SPELLING})", key.lower())
        if flag and value.lower() in _FLAGS:
            return _flagged(_split_of(flag[1]), _FLAGS[value.lower()])
        if key in self._keys_with_train or _SPLIT_KEYS.fullmatch(key.lower()):
            return self.in_file(value)
        if re.fullmatch(_ANY_SPELLING, value.lower()):  # group=test may be one arm of an experiment
            return ["train", _split_of(value.lower())]
        return []

    def in_file(self, text: str) -> list[str]:
        """Return the splits that a file's name, or any other plain text, names."""
        text = re.sub(r"(?i)(h[eo]ld)[ _-]?out", lambda match: f"{match[1]}out", text)
        # The second reading ignores case, and finds the split in a name such as TESTset.
        return self._in_words(text) or self._in_words(text.lower())

    def _in_words(self, text: str) -> list[str]:
        return [split for word in words_of(text) for split in self._in_word(word)]

    def _in_word(self, word: str) -> list[str]:
        if match := _JOINED.fullmatch(word) or _LEADING.fullmatch(word):
            return [_split_of(spelling) for spelling in re.findall(_ANY_SPELLING, match[1])]
        for match in re.finditer(_ANY_SPELLING, word):
            if _around(match) in self._paired:
                return [_split_of(match[0])]
        return []


def _around(match: re.Match[str]) -> tuple[str, str]:
    """Return the text before and after a match."""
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
    """Return the one split that a path names, apart from the words `shared` by all paths.

    `names` has the splits that each of the path's folders names, and then those of the file.
    """
    own = Counter(chain.from_iterable(names)) - shared
    if len(own) > 1:
        from_inside = (own.keys() & name for name in reversed(names))
        innermost = next(splits for splits in from_inside if splits)
        if len(innermost) == 1 and own.keys() - innermost == {"train"}:
            return innermost.pop()  # training_data/test.csv
        if own.keys() in ({"test", "holdout"}, {"test", "eval"}):
            return "test"
        if own.keys() in ({"valid", "holdout"}, {"valid", "eval"}):
            return "valid"
        raise UserError(
            f"DATA: by its name, {path} could be for {' or for '.join(sorted(own))}. {REMEDY}"
        )
    if own:
        return next(iter(own))
    return "train" if shared["train"] else None


def _resolve_synonyms(splits: list[str | None]) -> list[str | None]:
    """Take "eval" for validation and "holdout" for the test, unless only the other is free."""
    for word, usual, other in (("eval", "valid", "test"), ("holdout", "test", "valid")):
        meant = other if usual in splits and other not in splits else usual
        splits = [meant if split == word else split for split in splits]
    return splits
