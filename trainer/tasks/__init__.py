"""What a model predicts: the loss, the scores and the metrics of its labels.

A run's `Task` has a `Head` for each label, which `binary`, `regression`, `multiclass` or
`retrieval` implements. `build` makes it from the config.
"""
