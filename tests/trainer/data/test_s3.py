import os
from unittest.mock import patch

import numpy as np
from pyarrow import fs

from tests.support.s3 import s3_bucket
from tests.support.samples import click_config, read_all


def test_a_parquet_file_on_s3_gives_the_same_samples_as_on_disk(clicks_file):
    with s3_bucket() as (bucket, variables), patch.dict(os.environ, variables):
        uri = f"{bucket}/clicks.parquet"
        fs.copy_files(clicks_file, uri)
        samples = read_all(click_config(uri, data={"valid": []}))

    assert samples.num_rows == 1001
    local = read_all(click_config(clicks_file))
    np.testing.assert_equal(samples.to_pydict(), local.to_pydict())  # a missing price is NaN
