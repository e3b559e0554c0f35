"""Keeps a file from being read twice, and validation and test files out of training.

A file is "outright" if the config names it itself, and not through a folder or a glob.
"""

from trainer.core.errors import UserError
from trainer.data.discovery.listing import Listed, Note, some_of
from trainer.data.sources.options import format_by_name

ByIdentity = dict[object, Listed]  # the keys come from `Listed.identity`


def without_repeats(files: list[Listed], key: str, note: Note) -> ByIdentity:
    """Return each file once, in order of first mention. It is outright if any mention is."""
    distinct: ByIdentity = {}
    repeats = []
    for file in files:
        identity = file.identity()
        first = distinct.setdefault(identity, file)
        if first is not file:
            repeats.append(file.path)
            if file.outright:
                distinct[identity] = file
    if repeats:
        note(f"{key} names a file twice, and reads it once: {some_of(repeats)}.")
    return distinct


def kept_apart(splits: dict[str, list[Listed]], note: Note) -> dict[str, list[Listed]]:
    """Return each split's files, with none both in `train` and in another.

    Such a file is left out of training, unless only `data.train` names it outright.
    """
    found = {name: without_repeats(files, f"data.{name}", note) for name, files in splits.items()}
    train = found["train"]
    for name, held_out in found.items():
        if name == "train":
            continue
        shared = [identity for identity in train if identity in held_out]
        for identity in shared:
            if train[identity].outright and held_out[identity].outright:
                raise UserError(
                    f"data.train and data.{name} both name {train[identity].path}, so the model "
                    f"would be judged on rows that it has trained on. {_remedy(name)}"
                )
        trained = [identity for identity in shared if train[identity].outright]
        others = [identity for identity in shared if not train[identity].outright]
        _leave_out(held_out, trained, name, "train", note)
        _leave_out(train, others, "train", name, note)
    return {name: list(files.values()) for name, files in found.items()}


def _leave_out(files: ByIdentity, shared: list[object], split: str, other: str, note: Note) -> None:
    """Remove the `shared` files from those of `split`, and raise if that leaves it no data."""
    paths = [files.pop(identity).path for identity in shared]
    if not paths:
        return
    removed_data = any(map(format_by_name, paths))
    only_side_files = removed_data and not any(format_by_name(file.path) for file in files.values())
    if not files or only_side_files:
        raise UserError(
            f"data.{split} has no data file that is not in data.{other} too, so the model would be "
            "judged on rows that it has trained on. "
            + _remedy(other if split == "train" else split)
        )
    note(f"data.{split} leaves out {some_of(paths)}, which data.{other} has.")


def _remedy(split: str) -> str:
    if split == "test":
        return "Give data.test files of its own, or add data.test=null."
    return (
        "Give each its own files, or hold out rows with data.valid=null and data.valid_share=0.1."
    )
