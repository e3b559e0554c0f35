"""All that knows Ray: the driver, the workers, their placement and the embedded cluster."""

import gc

# The driver and every worker begin here. These imports make objects that last as long as the
# process, and searching them for garbage again and again takes seconds, at the start and the exit.
gc.disable()
try:
    import ray  # noqa: F401

    import trainer.training.trainer  # noqa: F401
finally:
    gc.freeze()
    gc.enable()
