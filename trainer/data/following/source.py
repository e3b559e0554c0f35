"""`Source`: where a followed run's files come from, such as a folder or a Delta Lake table."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from trainer.data.discovery.listing import Constants

# What became of files that were not trained on as they are: they could not be read, came after the
# horizon, or were changed after they were taken.
Trouble = Literal["bad", "late", "changed"]
# Tells the user of some files, by their paths, with a sentence. It also counts them.
Alert = Callable[[Trouble, Sequence[str], str], None]


@dataclass(frozen=True)
class Arrival:
    """A file that a source offers. If the file changes, it is another arrival."""

    path: str
    bytes: int
    modified: int  # nanoseconds since 1970
    # Only a table's file has them: its partition values, and a null for each other column.
    constants: Constants | None = None


class Source(Protocol):
    """Offers each file until it is settled, and never afterwards.

    It is made from a `position`, or from None in a new run. A resumed run then settles whatever it
    has taken since that position, before it asks for arrivals.
    """

    def arrivals(self) -> Sequence[Arrival]:
        """Look for new files, and return those that are not settled, in the order to take them.

        Raise an `OSError` if the storage fails. The call may then be repeated.
        """

    def settle(self, arrival: Arrival, *, is_taken: bool) -> None:
        """Stop offering a file, which was taken or else set aside."""

    def position(self) -> dict[str, Any]:
        """Return what is settled, as JSON whose size does not grow with the run's age."""

    def taken(self) -> Iterable[str]:
        """Yield the files that were taken and are still there, if deleting them is up to a user."""
