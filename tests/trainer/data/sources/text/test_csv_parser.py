"""A process may end right after it has read delimited text."""

import subprocess
import sys

from tests.support.command import environment

# Each child reads until a thread of pyarrow's is left to free a reader, and then ends. The long
# switch interval keeps the GIL from that thread, as a busy machine does by chance.
ENDS_AT_ONCE = """
import os, sys, weakref
import pyarrow as pa
from trainer.data.sources.text.csv_checks import BadRowHandler
from trainer.data.sources.text.csv_dialect import Dialect
from trainer.data.sources.text.csv_parser import CsvParser

parser = CsvParser(Dialect(["a", "b"], ",", 0, "data.columns", "utf-8"), ["a"])
for _ in range(2):
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    sys.setswitchinterval(10)
    for _ in range(500):
        handler = BadRowHandler(skips=False)
        held = weakref.ref(handler)
        list(parser.rows(pa.input_stream(sys.argv[1]), handler))
        del handler
        if held():
            break
    sys.exit()
os._exit(0)
"""


def test_a_process_does_not_abort_if_pyarrow_still_holds_a_reader_at_its_end(tmp_path):
    (tmp_path / "rows.csv").write_text("1,2\n" * 50)
    command = [sys.executable, "-c", ENDS_AT_ONCE, tmp_path / "rows.csv"]
    codes = subprocess.check_output(command, env=environment(tmp_path / "home"), timeout=120)
    assert codes.split() == [b"0", b"0"]
