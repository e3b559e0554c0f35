"""A run's data, ready to read: what the driver works out once and hands to every worker."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from trainer.config import Config
from trainer.data.dataset import Dataset
from trainer.data.encoder import Encoder
from trainer.data.order import Order
from trainer.data.scaling import Scaling

BAG_SAMPLE_ROWS = 4096


@dataclass(frozen=True)
class Splits:
    datasets: dict[str, Dataset]
    scaling: Scaling | None
    bag_lengths: dict[str, float]  # each feature's mean, for the planner's costs

    def epoch_steps(self, config: Config) -> int:
        return Order.for_training(config, self.datasets["train"].rows).batches

    @classmethod
    def measure(
        cls, config: Config, datasets: dict[str, Dataset], scaling: Scaling | None = None
    ) -> Self:
        """A trained model brings its `scaling`, as it expects dense values on that scale."""
        encoder, train = Encoder.of(config), datasets["train"]
        head = pa.concat_batches(list(train.read(encoder, 0, min(train.rows, BAG_SAMPLE_ROWS))))
        lengths = {
            column: pc.mean(pc.list_value_length(head[f"bags{index}"])).as_py()
            for index, column in enumerate(config.features)
        }
        return cls(datasets, scaling or Scaling.fit(config.data, train, encoder), lengths)
