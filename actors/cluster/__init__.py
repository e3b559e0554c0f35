"""What any group of Ray actors needs: a cluster, placement, calls and a heartbeat."""

import gc

# The driver and every worker import this package first. The imports below create objects that live
# as long as the process. Letting the garbage collector scan them costs seconds at start and exit.
gc.disable()
try:
    import ray  # noqa: F401

    import trainer.training.trainer  # noqa: F401
finally:
    gc.freeze()
    gc.enable()
