from actors.tracking.terminal import Terminal


def test_a_terminal_gets_a_progress_bar_and_user_text_is_not_read_as_markup(monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    terminal = Terminal()
    terminal.say("runs/[red]:smile:")
    with terminal.progress(0, 80):
        terminal.training({"step": 20, "loss": 0.5, "train/auc": None, "samples_per_second": 1234})
    shown = capsys.readouterr().out
    assert "runs/[red]:smile:" in shown
    assert "━" in shown
    assert "20/80" in shown
    assert "loss 0.5000  AUC undefined  1,234 samples/s" in shown
