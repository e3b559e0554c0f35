"""What a part of the checkpoint benchmark measured, in the same form for both sides."""

from dataclasses import dataclass

from benchmarks.harness.report import Row, optional, print_figures, print_table


@dataclass(frozen=True)
class SaveCost:
    """The cost of one checkpoint."""

    name: str
    gb: float
    pause_seconds: float  # for which training stands still
    write_seconds: float
    # The wall time of the pause and of the steps during the write, beyond that of usual steps.
    lost_seconds: float | None = None


@dataclass(frozen=True)
class Results:
    """One side's saves, and its other figures as text by what they measure."""

    side: str
    saves: list[SaveCost]
    figures: dict[str, str]

    def print(self) -> None:
        print_table([self._row(save) for save in self.saves])
        print_figures({f"{self.side}, {name}": figure for name, figure in self.figures.items()})

    def _row(self, save: SaveCost) -> Row:
        return {
            "Side": self.side,
            "Save": save.name,
            "GB": f"{save.gb:.2f}",
            "Pause, s": f"{save.pause_seconds:.2f}",
            "Written in, s": f"{save.write_seconds:.1f}",
            "Training lost, s": optional(save.lost_seconds, ".2f"),
        }
