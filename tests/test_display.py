from unmix.core import display


def test_a_log_shows_progress_before_the_stage_ends(capsys, monkeypatch):
    for seconds, lines in ((60, 0), (0, 2)):
        monkeypatch.setattr(display, "LOG_SECONDS", seconds)
        with display.progress("Training", 4) as advance:
            advance(1)
            advance(1)
            during = capsys.readouterr().err
        assert during.count("Training") == lines and ("50%" in during) == bool(lines)
        assert "100%" in capsys.readouterr().err
