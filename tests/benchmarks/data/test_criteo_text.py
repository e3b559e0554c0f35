import re

from benchmarks.data import criteo_text


def test_generated_criteo_text_has_a_label_13_counts_and_26_hex_ids_a_line(tmp_path):
    path = criteo_text.write_text(tmp_path, 100)
    assert re.fullmatch(r"([01](\t\d*){13}(\t([0-9a-f]{8})?){26}\n){100}", path.read_text())
