"""The commands that use a trained model, and their scorers."""

import actors.cluster  # noqa: F401  (first, as it loads Ray and torch the quick way)
