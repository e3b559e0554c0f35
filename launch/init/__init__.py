"""`shardline init`: from a sample of the data to a config.

`writer.starter_config` runs the steps in order: `splits` assigns the files to training, validation
and the test, `sample` reads some training rows, `roles` decides what each column is, and `held_out`
picks validation rows if no file has them.
"""
