"""All that knows Ray: the driver, the workers, their placement and the embedded cluster."""
