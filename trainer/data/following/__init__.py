"""Training on files as they arrive, under `data.follow`.

A `Source` says which files have arrived. The `Intake` checks and converts each one, and takes those
that are ready as a **group**, which is trained on like one epoch of a small data set. It writes
each group to the run's `Journal` first, so that a resumed run can replay it.
"""
