"""What a user asks of `prepare`, and the checks that need no file."""

from dataclasses import dataclass, field
from typing import Literal

from trainer.core.errors import UserError
from trainer.data.sources.options import ReadOptions

Task = Literal["ranking", "retrieval", "next_item"]
Split = Literal["time", "last"]

DEFAULT_SHARE = 0.1
DEFAULT_MEMORY_GB = 4.0


@dataclass(frozen=True)
class PrepareRequest:
    """The command's arguments. Each field is named as its flag."""

    events: list[str]
    user: str
    item: str
    task: Task
    output: str
    time: str | None = None
    action: str | None = None
    label: list[str] = field(default_factory=list)
    context: list[str] = field(default_factory=list)
    users: str | None = None
    users_key: str | None = None
    items: str | None = None
    items_key: str | None = None
    split: Split | None = None
    valid_share: float | None = None
    test_share: float | None = None
    max_length: int | None = None
    memory_gb: float = DEFAULT_MEMORY_GB
    spill_dir: str | None = None
    overwrite: bool = False
    reading: ReadOptions = field(default_factory=ReadOptions)

    def __post_init__(self) -> None:
        self._check_task()
        self._check_shares()
        flags: dict[str, str] = {}
        for flag, name in self.named_columns.items():
            if not name.strip():
                raise UserError(f"{flag} is empty. Name a column.")
            if (first := flags.setdefault(name.strip().casefold(), flag)) != flag:
                raise UserError(
                    f"{first} and {flag} both name {name!r}. Each needs its own column."
                )
        for flag, table, key in (
            ("--users", self.users, self.users_key),
            ("--items", self.items, self.items_key),
        ):
            if key and not table:
                raise UserError(f"{flag}-key names a column of {flag}. Add that.")

    def _check_task(self) -> None:
        if self.task == "ranking" and not self.label:
            raise UserError(
                "--task ranking needs --label: a column, or NAME=SQL such as 'liked=rating >= 8'."
            )
        if self.task != "ranking" and self.label:
            raise UserError(f"--label is for --task ranking. In {self.task}, it is the item.")
        if self.task != "retrieval" and self.context:
            raise UserError("--context is for --task retrieval. Remove it.")

    def _check_shares(self) -> None:
        if not self.splits_by_time and (self.valid_share, self.test_share) != (None, None):
            raise UserError("--valid-share and --test-share are for --split time. Add that.")
        if not (all(share > 0 for share in self.shares) and sum(self.shares) < 1):
            raise UserError("--valid-share and --test-share must be above 0, and below 1 together.")

    @property
    def named_columns(self) -> dict[str, str]:
        """The log's columns that have a role, by their flags."""
        names = {"--user": self.user, "--item": self.item, "--time": self.time}
        names["--action"] = self.action
        return {flag: name for flag, name in names.items() if name is not None}

    @property
    def splits_by_time(self) -> bool:
        return self.split == "time" if self.split else self.task != "next_item"

    @property
    def shares(self) -> tuple[float, float]:
        """Of the events, for validation and for the test."""
        valid, test = (
            DEFAULT_SHARE if x is None else x for x in (self.valid_share, self.test_share)
        )
        return valid, test
