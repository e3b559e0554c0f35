"""How a scorer is set up. Importing this loads neither torch nor Ray."""

from numbers import Integral
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from trainer.core.errors import UserError
from trainer.core.schema import Tier
from trainer.core.section import Count, Positive, Section, Text
from trainer.core.sections.tasks import MAX_TOP


def _whole_or_a_share(gpus: float) -> float:
    if gpus > 1 and gpus % 1:
        raise ValueError("it should be a whole number, or a share of one GPU")
    return gpus


DEFAULT_TOP = 10  # items in a list of recommendations
IMPORTANCE_ROWS = 200_000  # in the sample on which the inputs are shuffled


def checked_top(top: Any) -> int:
    """Return the length of the lists that a caller has asked for, or refuse it."""
    if isinstance(top, bool) or not isinstance(top, Integral) or not 1 <= int(top) <= MAX_TOP:
        raise UserError(f"top: give a whole number from 1 to {MAX_TOP:,}, not {top!r:.60}.")
    return int(top)


class Options(Section):
    """A user's choices for scoring. A `batch_size` or `precision` of None follows the run's."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    gpus: Annotated[float, Field(ge=0.01), AfterValidator(_whole_or_a_share)] = 1
    batch_size: Annotated[Count, Field(le=2**24)] | None = None
    precision: Literal["fp32", "bf16"] | None = None
    compile: bool = False
    storage: dict[Text, Tier] = {}
    storage_dir: Text | None = None
    host_gb: Positive | None = None

    def uses_gpu(self, available: int) -> bool:
        """Return whether to score on GPUs. With `auto`, any `gpus` but the default demands them."""
        return self.device == "cuda" or (
            self.device == "auto" and (available > 0 or self.gpus != 1)
        )
