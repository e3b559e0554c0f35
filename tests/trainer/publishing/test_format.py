"""What a followed run has stored in format 1 must open in every later release. Never rewrite it."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from tests.support.publishing import scores
from trainer.data.following.journal import Journal, read_start
from trainer.io.folder import Folder
from trainer.publishing.subscriber import ModelSource

STORED = Path(__file__).with_name("format1")


def test_a_stored_export_and_its_deltas_give_the_scores_of_their_checkpoint():
    source = ModelSource(str(STORED / "model"))
    source.refresh()
    assert (source.current.number, source.current.export.step, source.problem) == (3, 11, None)
    rows = pq.read_table(STORED / "scores.parquet")
    np.testing.assert_allclose(scores(source.current.export, rows), rows["score"], atol=1e-6)


def test_the_stored_record_of_followed_files_is_read():
    run = Folder(STORED / "run")
    journal = Journal(run, lock=None)
    groups = [(x.first_step, x.last_step, x.rows) for x in journal.groups()]
    assert groups == [(3, 7, 30), (7, 11, 25)]
    assert (journal.state().step, journal.state().taken_files) == (11, 3)
    assert read_start(run).measures.lists == ["history", "tags"]
