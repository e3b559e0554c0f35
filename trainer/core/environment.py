"""Settings that libraries read from the environment as they load, and that no call can change.

They must be set before pyarrow or torch is imported, so this module imports neither. A value that
the user has set is kept.
"""

import os

# Arrow's allocator returns freed pages to the kernel after a second, and the loader then spends a
# fifth of its time in faulting them in again. This is in milliseconds.
ARROW = {"MIMALLOC_PURGE_DELAY": "10000"}
# Threads that spin while they wait can make a busy machine twenty times slower, and even a bounded
# spin nine times.
OPENMP = {"OMP_WAIT_POLICY": "PASSIVE"}


def unless_set(defaults: dict[str, str]) -> dict[str, str]:
    """Return the variables, with this process's own value for each that it has."""
    return {name: os.environ.get(name) or value for name, value in defaults.items()}
