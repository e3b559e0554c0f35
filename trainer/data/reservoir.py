"""`Reservoir`: a uniform sample of any number of rows, in bounded memory."""

import numpy as np
import pyarrow as pa


class Reservoir:
    """Keeps the `size` rows with the lowest lots, which are random numbers that the caller draws.

    So the sample depends neither on how the rows come in pieces, nor on the order of those.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._pieces: list[tuple[np.ndarray, pa.RecordBatch]] = []  # each with its lots
        self._highest: np.generic | None = None  # a higher lot can no longer be among the lowest
        self._rows = 0

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def add(self, lots: np.ndarray, rows: pa.RecordBatch) -> None:
        """Offer some rows, with a lot [rows] for each."""
        if self._highest is not None:
            (drawn,) = (lots <= self._highest).nonzero()
            lots = lots[drawn]
            rows = rows.take(drawn)
        self._pieces.append((lots, rows))
        self._rows += len(rows)
        if self._rows > 2 * self._size:
            lots, rows = self.sample()
            self._pieces = [(lots, rows)]
            self._highest = lots[-1]
            self._rows = self._size

    def sample(self) -> tuple[np.ndarray, pa.RecordBatch]:
        """Return the lowest lots in rising order, and their rows. Some must have been offered."""
        lots = np.concatenate([lots for lots, _ in self._pieces])
        order = lots.argsort()[: self._size]
        return lots[order], pa.concat_batches([rows for _, rows in self._pieces]).take(order)
