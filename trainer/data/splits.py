"""A run's data sets and their statistics, which the driver works out once for all workers."""

from dataclasses import dataclass

from trainer.data.catalogue import Catalogue
from trainer.data.config import DataSpec, ValidFrom
from trainer.data.dataset import Dataset
from trainer.data.id_statistics import IdStatistics
from trainer.data.loader.sampler import Sampler
from trainer.data.loader.windows import WindowShape
from trainer.data.transforms.normalize import Scaling

FILES_ORDER = "files"


@dataclass(frozen=True)
class Splits:
    """Each split's data set, and the statistics of the training data. `prepare` makes it."""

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
    def epoch_steps(self) -> int:
        return -(-self.datasets["train"].rows // self.spec.batch_size)

    @property
    def order(self) -> str:
        """Identifies the order of the training samples, for a resumed run to compare."""
        return self.sampler("train").digest if self.spec.data.shuffle else FILES_ORDER

    def sampler(self, split: str) -> Sampler:
        """Return a split's order. Metrics depend on none, so only training's is shuffled."""
        trains = split == "train"
        shuffles = trains and self.spec.data.shuffle
        seed = self.spec.seed if shuffles else None
        sequences = [
            n for n, feature in enumerate(self.spec.features.values()) if feature.is_sequence
        ]
        in_order = trains and not shuffles
        return Sampler.of(self.datasets[split], self.shapes[split], seed, in_order, sequences)
