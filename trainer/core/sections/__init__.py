"""The sections of the config that no single component owns. `trainer.config` joins them."""
