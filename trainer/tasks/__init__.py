"""What a model predicts: the loss, the scores and the metrics of its labels.

`task` has the interface, `binary` implements it, and `build` makes a run's task.
"""
