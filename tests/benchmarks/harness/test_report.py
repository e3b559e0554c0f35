from benchmarks.harness.report import print_table


def test_a_result_table_leaves_missing_cells_empty_and_puts_notes_below(capsys):
    print_table([{"Side": "ours"}, {"Side": "peer", "ms": "2"}], ["A note."])
    assert capsys.readouterr().out.splitlines() == [
        "| Side | ms |",
        "|---|---|",
        "| ours |  |",
        "| peer | 2 |",
        "",
        "A note.",
    ]
