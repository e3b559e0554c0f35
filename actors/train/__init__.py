"""The driver of a training run, and its workers."""

import actors.cluster  # noqa: F401  (first, as it loads Ray and torch the quick way)
