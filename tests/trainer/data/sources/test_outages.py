"""Every read and write of an object store rides out an outage, and a refusal is put into words."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.harness.proxy import CUT, DROP
from tests.support.command import ROOT, shardline, wait_until
from tests.support.samples import files_at
from tests.trainer.data.sources.test_s3 import noise, stored, uploaded, values
from tests.trainer.data.test_dataset import CSV, TABLE, config_for, samples
from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import RunError, UserError
from trainer.data.fingerprint import Checksums, checksum_of
from trainer.data.sources.conversion import convert
from trainer.data.transforms.encoder import Encoder
from trainer.io import outage, paths
from trainer.io.access import Denied, NoAccess
from trainer.io.folder import Folder
from trainer.io.outage import Outage, patiently, storage_threads, warning_of_outages
from trainer.outputs.atomic import new_file, new_folder

pytestmark = pytest.mark.slow

FORMATS = ["a.parquet", "a.orc", "a.arrow", "a.arrows", "a.csv", "a.csv.gz", "a.jsonl.gz"]
ROWS = 20_000


@contextmanager
def reconnected(**changes):
    """Connections keep the credentials and the retries that they were made with."""
    paths._connect.cache_clear()
    with patch.dict(os.environ, changes):
        yield
    paths._connect.cache_clear()


@pytest.fixture(autouse=True)
def no_quick_retries():
    """Or they would hide short faults from the policy."""
    with patch.object(paths, "QUICK_RETRIES", 1), reconnected():
        yield


@pytest.fixture
def hurried():
    """The policy's clock gains a minute whenever it is read."""
    with patch.object(outage, "time", SimpleNamespace(monotonic=count(0, 60).__next__)):
        yield


def each_fails_once(proxy, fault, only=lambda request: True):
    """Fail each distinct request, also as the client repeats it, until the policy does."""
    first = {}

    def before(request):
        key = request.method, request.path, request.headers["Range"], *sorted(request.query)
        call = request.headers["amz-sdk-invocation-id"]
        return fault if only(request) and first.setdefault(key, call) == call else None

    proxy.before = before


@pytest.mark.parametrize(
    "fault", [408, 429, 500, 502, 503, 504, (503, "ServiceUnavailable"), CUT, DROP], ids=str
)
def test_each_operation_of_a_folder_outlasts_each_fault(remote, proxy, fault):
    each_fails_once(proxy, fault)
    remote.write("a", b"first")
    with remote.making("b") as partial:
        partial.write_bytes(b"second")
    with remote.making("empty") as partial:
        partial.touch()
    remote.rename("a", "c")
    assert remote.sizes() == {"b": 6, "c": 5, "empty": 0}
    assert remote.read("b") == b"second"
    remote.remove("b")
    assert remote.names() == ["c", "empty"]


@pytest.mark.parametrize("fault", [(400, "Throttling"), (400, "RequestTimeout")], ids=str)
def test_throttling_and_timeouts_count_under_status_400_too(remote, proxy, fault):
    proxy.before = lambda request: fault if len(proxy.requests) < 7 else None
    assert not remote.has("a")


def test_an_upload_that_loses_a_part_leaves_no_object(remote, proxy):
    proxy.before = lambda request: 503 if request.query.get("partNumber") == "2" else None
    hasty, data = Folder(remote.location, patience=0), bytes(25 * 2**20)
    with pytest.raises(Outage):
        hasty.write("a", data)
    with pytest.raises(Outage), hasty.making("b") as partial:
        partial.write_bytes(data)
    assert remote.sizes() == {}


def test_folders_derived_from_a_folder_keep_its_patience():
    folder = Folder("s3://bucket/run", patience=7)
    assert (folder / "checkpoints").patience == folder.parent.patience == 7


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_resumes_reading_after_a_storage_fault(remote, proxy, name):
    table = noise(ROWS * (4 if ".csv" in name else 1))
    data = stored(table, name, ROWS // 4)
    each_fails_once(proxy, 429)
    file, encoder = uploaded(remote, name, data)
    proxy.reset()
    each_fails_once(proxy, CUT)
    np.testing.assert_equal(values(file.read(encoder)), np.stack(table.columns))
    # Half of each request is lost twice, and nothing before it is asked for again.
    assert len(data) < sum(x.response_bytes for x in proxy.requests) <= 2 * (len(data) + 2**17)


def test_a_conversion_and_its_cache_outlast_faults(remote, proxy):
    table = pa.table({name: np.arange(ROWS) * n for n, name in enumerate("abcd")})
    remote.write("a.csv", stored(table, "a.csv"))
    encoder = Encoder((), tuple("abcd"), ())
    (file,) = files_at([remote.path("a.csv")], encoder)
    each_fails_once(proxy, 503)
    converted = convert(file, encoder, remote.path("cache"), threaded=True)
    each_fails_once(proxy, 503)
    np.testing.assert_equal(values(converted.read(encoder)), np.stack(table.columns))


@pytest.mark.parametrize("fault", [429, 503, CUT, DROP], ids=str)
def test_a_delta_log_outlasts_faults(remote, proxy, tmp_path, fault):
    pytest.importorskip("deltalake").write_deltalake(tmp_path, TABLE)
    for name in Folder(tmp_path).sizes():
        remote.write(name, (tmp_path / name).read_bytes())
    tries = count()
    proxy.before = lambda x: fault if x.path.endswith("0.json") and next(tries) < 8 else None
    with patch("trainer.data.discovery.delta.QUICK_RETRIES", 0):
        assert samples(remote) == samples(tmp_path)
    assert next(tries) > 8

    proxy.before = lambda x: (400, "ExpiredToken") if x.path.endswith("0.json") else None
    with pytest.raises(NoAccess, match="have expired"):
        samples(remote)


def test_outputs_outlast_faults(remote, proxy):
    each_fails_once(proxy, 429)
    with new_file(remote.path("scores"), overwrite=False) as partial:
        partial.write_text("1")
    with new_folder(remote.path("export"), False, "index", lambda _: set()) as partial:
        (partial / "index").write_text("22")
    assert remote.sizes() == {"scores": 1, "export/index": 2}


@pytest.mark.parametrize("name", ["a.parquet", "a.orc", "a.arrows", "a.csv.gz"])
@pytest.mark.parametrize("fault", [503, None])
def test_no_row_comes_from_an_object_that_is_replaced_as_it_is_read(remote, proxy, name, fault):
    table = noise(3 * ROWS)
    file, encoder = uploaded(remote, name, stored(table, name, ROWS))
    newer = stored(noise(3 * ROWS, seed=1), name, ROWS)
    gets = count(1 if "parq" in name else 0)  # its footer is remembered, so one request is left

    def replace(request):
        if request.method == "GET" and (number := next(gets)) in (1, 2):
            if number == 1:
                remote.write(name, newer)
            return fault

    proxy.before, batches = replace, []
    with pytest.raises(UserError, match="has changed since"):
        for batch in file.read(encoder):
            batches.append(batch)
    assert all(np.isin(batch[0], table["a"]).all() for batch in batches)


@pytest.mark.parametrize("name", FORMATS)
def test_a_lasting_outage_is_neither_damage_nor_a_users_mistake(remote, proxy, hurried, name):
    file, encoder = uploaded(remote, name, stored(noise(ROWS), name))
    gets = count()
    proxy.before = lambda request: 503 if request.method == "GET" and next(gets) else None
    with pytest.raises(RunError, match=f"^{file.path} cannot be read: the object store is still"):
        for _ in range(2):
            list(file.read(encoder))


@pytest.mark.parametrize(("fault", "kind"), [(503, RunError), (403, NoAccess)])
def test_a_file_that_is_out_of_reach_is_no_side_file(remote, proxy, hurried, fault, kind):
    remote.write("a.parquet", stored(noise(10), "a.parquet"))
    remote.write("more", stored(noise(ROWS), "a.parquet"))
    proxy.before = lambda x: fault if x.method == "GET" and x.path.endswith("more") else None
    with pytest.raises(kind, match="more cannot be read"):
        files_at([remote], Encoder.of_kept(["a"]).keeping({"a": pa.int64()}), format="parquet")


def test_commands_end_with_code_1_when_the_outage_lasts(remote, proxy, hurried, tmp_path):
    (tmp_path / "a.csv").write_text(CSV)
    proxy.status = 503
    for command in (
        ["init", remote, "--label", "label", "--output", tmp_path / "config.yaml"],
        ["export", remote, "--output", tmp_path / "model"],
    ):
        finished = shardline(*command)
        assert finished.code == 1
        assert "the object store is still out after" in finished.stderr
    with pytest.raises(RunError, match="still out"), new_file(remote.path("scores"), False):
        pass


def test_checksums_outlast_faults_and_a_lasting_outage_costs_one_wait(remote, proxy, hurried):
    for n in range(9):
        remote.write(f"{n}.csv", CSV.encode())
    listed = files_at([remote], Encoder.of(config_for(remote).data_spec))
    checksums = Checksums({"train": listed}, {})
    proxy.status = 503
    with checksums.reading():
        assert len(checksums.finish()) == 9
        assert len({x.path for x in proxy.requests if x.status == 503}) <= 4
        proxy.reset()
        each_fails_once(proxy, CUT)
        assert checksums.finish() == []
    assert {x.checksum for x in checksums.fingerprints()["train"]} == {checksum_of([CSV.encode()])}


def test_abandoned_threads_stop_waiting_for_storage(remote, proxy):
    proxy.status = 503
    with storage_threads(1, "test") as pool:
        waiting = pool.submit(remote.has, "a")
        wait_until(lambda: proxy.requests)
    assert isinstance(waiting.exception(), Outage)
    assert "after 300 s" not in str(waiting.exception())


def test_retry_pauses_grow_and_differ_and_one_warning_is_given():
    now, pauses, warnings = [0.0], [], []

    def fail():
        raise OSError("AWS Error SLOW_DOWN during GetObject operation")

    def sleep(_, seconds):
        pauses.append(seconds)
        now[0] += seconds

    with (
        patch.object(outage, "time", SimpleNamespace(monotonic=lambda: now[0])),
        patch.object(threading.Event, "wait", sleep),
        patch.object(outage, "_process", outage._Process()),
        warning_of_outages(warnings.append),
        pytest.raises(Outage, match="after 300 s"),
    ):
        patiently(fail)
    assert pauses[0] < 1 < 4 <= pauses[10] <= 8
    assert len(set(pauses)) == len(pauses)
    assert len(warnings) == 1


def test_an_address_where_nothing_has_answered_is_refused_unless_trusted(remote, hurried):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with reconnected(AWS_ENDPOINT_URL=(url := f"http://127.0.0.1:{closed.getsockname()[1]}")):
            with pytest.raises(NoAccess, match=f"nothing answers at {url}"):
                samples(remote)
            outage.trust_address()
            with pytest.raises(RunError, match="still out"):
                samples(remote)


def test_a_command_that_starts_during_an_outage_waits(remote, proxy):
    proxy.status = 503
    with (
        patch.object(outage, "_process", outage._Process()),
        patch.object(outage, "FIRST_CONTACT_SECONDS", 0),
        ThreadPoolExecutor(1) as pool,
    ):
        found = pool.submit(remote.has, "a")
        wait_until(lambda: found.done() or len(proxy.requests) > 6)
        proxy.status = None
        assert found.result() is False


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "has no S3 key"),
        ({"AWS_ACCESS_KEY_ID": "unknown"}, "does not know the access key"),
        ({"AWS_SECRET_ACCESS_KEY": "mistaken"}, "does not belong to its access key"),
        ({"AWS_SESSION_TOKEN": "mistaken"}, "session token .* is wrong"),
    ],
)
def test_missing_and_wrong_credentials_are_explained_at_once(
    remote, proxy, tmp_path, changes, words
):
    uses = [
        lambda: samples(remote.path("a.csv")),
        lambda: remote.has("a"),
        lambda: remote.read("a"),
        lambda: remote.write("a", b""),
        lambda: CheckpointReader.open(str(remote)),
    ]
    with reconnected(HOME=str(tmp_path), **changes):
        for use in uses:
            proxy.reset()
            with pytest.raises(NoAccess, match=f"{words}.*a role.*--credentials"):
                use()
            assert len(proxy.requests) <= 2


@pytest.mark.parametrize("name", ["a.parquet", "a.orc", "a.csv.gz"])
@pytest.mark.parametrize(
    ("fault", "words"), [((400, "ExpiredToken"), "have expired"), (403, "do not allow it")]
)
def test_credentials_that_fail_in_the_middle_of_a_file_are_explained(
    remote, proxy, name, fault, words
):
    file, encoder = uploaded(remote, name, stored(noise(3 * ROWS), name))
    proxy.reset()
    served = 1 if "parq" in name else 3  # the requests before one for rows
    proxy.before = lambda request: fault if len(proxy.requests) > served else None
    with pytest.raises(NoAccess, match=f"^{file.path} cannot be read: .*{words}"):
        list(file.read(encoder))
    assert sum(request.status >= 400 for request in proxy.requests) <= 3  # one asks for the cause


def test_the_refusal_of_a_short_read_is_no_outage(remote, proxy):
    """pyarrow has no room for the error's text, and reports an internal failure."""
    remote.write("a", b"short")
    proxy.reset()
    proxy.before = lambda request: (400, "ExpiredToken") if len(proxy.requests) > 1 else None
    with pytest.raises(Denied, match="have expired"):
        remote.read("a")


@pytest.mark.parametrize("is_out", [False, True])
def test_a_process_can_end_while_text_is_read_ahead(remote, proxy, is_out):
    remote.write("a.csv.gz", stored(noise(2**19), "a.csv.gz"))
    program = """if True:
        import sys
        from tests.trainer.data.sources.test_s3 import Encoder, files_at, pa
        files_at(sys.argv[1:], Encoder.of_kept(["a"]).keeping({"a": pa.int64()}))
    """

    def before(request):
        start = (request.headers["Range"] or "bytes=0-").removeprefix("bytes=").partition("-")[0]
        return 503 if is_out and int(start) > 2**23 else None

    proxy.before = before
    command = [sys.executable, "-c", program, remote.path("a.csv.gz")]
    subprocess.run(command, cwd=ROOT, check=True, timeout=120)
