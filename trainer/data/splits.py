"""A run's data sets and their statistics, which the driver works out once for all workers."""

from dataclasses import dataclass

import numpy as np

from trainer.core.sections.train import ENDLESS
from trainer.data.catalogue import Catalogue
from trainer.data.config import DataSpec, ValidFrom
from trainer.data.dataset import Dataset
from trainer.data.id_statistics import IdStatistics
from trainer.data.loader.groups import Group
from trainer.data.loader.sampler import VERSION, Sampler, random_words
from trainer.data.loader.windows import WindowShape
from trainer.data.transforms.normalize import Scaling

FILES_ORDER = "files"


@dataclass(frozen=True)
class Splits:
    """Each split's data set, and the statistics of the training data. `prepare` makes it.

    Under `data.follow`, training has a shape and no data set, as it reads one `Group` at a time.
    """

    spec: DataSpec
    datasets: dict[str, Dataset]
    shapes: dict[str, WindowShape]
    scaling: Scaling | None
    id_statistics: IdStatistics  # for the planner
    lists: list[str]  # the features that come as lists, with no separator
    skipped: dict[str, int]  # the number of skipped bad rows, for each split that has any
    valid_from: ValidFrom | None  # how rows were held out, if any were
    # As in `discovery.finding.DiscoveredData`. The checkpoints keep them.
    signs_in_ids: dict[str, str]
    table_versions: dict[str, int]
    catalogue: Catalogue | None = None  # of a retrieval task

    @property
    def train_rows(self) -> int | None:
        """None if the data is followed."""
        return None if self.spec.data.follow else self.datasets["train"].rows

    @property
    def epoch_steps(self) -> int:
        rows = self.train_rows
        return ENDLESS if rows is None else -(-rows // self.spec.batch_size)

    @property
    def order(self) -> str:
        """Identifies the order of the training samples, for a resumed run to compare."""
        if not self.spec.data.shuffle:
            return FILES_ORDER
        return f"groups {VERSION}" if self.spec.data.follow else self.sampler("train").digest

    def sampler(self, split: str) -> Sampler:
        """Return a split's order. Metrics depend on none, so only training's is shuffled."""
        return self._sampler(split, self.datasets[split], self.spec.seed)

    def group_sampler(self, group: Group) -> Sampler:
        """Return a group's order. Each has a seed of its own, or all of a size had the same."""
        (word,) = random_words(np.array([group.first_step]), self.spec.seed)
        return self._sampler("train", group.dataset, int(word >> 1))

    def _sampler(self, split: str, dataset: Dataset, seed: int) -> Sampler:
        trains = split == "train"
        shuffles = trains and self.spec.data.shuffle
        sequences = [
            n for n, feature in enumerate(self.spec.features.values()) if feature.is_sequence
        ]
        in_order = trains and not shuffles
        return Sampler.of(
            dataset, self.shapes[split], seed if shuffles else None, in_order, sequences
        )
