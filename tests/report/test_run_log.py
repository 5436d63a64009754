import logging
import sys

import torch
import yaml

from treadle.report.run_log import BACKUPS, console_log, run_log

logger = logging.getLogger("treadle.somewhere")


def test_the_log_has_versions_settings_early_messages_and_later_ones_in_order(tmp_path):
    with console_log("info"):
        logger.info("before the folder")
        with run_log(tmp_path / "run", {"optim": {"lr": 0.5, "betas": (0.9, 0.95)}, "out": tmp_path}, "info"):
            logger.info("during")
            logger.debug("a detail")
    *header, early, late = (tmp_path / "run/run.log").read_text().splitlines()
    assert f"torch {torch.__version__}" in header[0]
    settings = {"optim": {"lr": 0.5, "betas": [0.9, 0.95]}, "out": str(tmp_path)}
    assert yaml.safe_load("\n".join(header)) == {"settings": settings}
    assert early.endswith("before the folder") and late.endswith("during")


def test_nested_consoles_print_once_at_the_inner_level_and_leave_nothing_behind(capsys):
    root = logging.getLogger("treadle")
    before = (list(root.handlers), root.level, root.propagate)
    with console_log("info"):
        with console_log("warning"):
            logger.info("hidden")
            logger.warning("careful")
        logger.info("shown")
    assert capsys.readouterr().err == "warning: careful\nshown\n"
    assert (root.handlers, root.level, root.propagate) == before


def test_an_applications_own_console_handler_does_not_double_the_lines(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    with console_log("info"):
        logger.info("once")
    assert capsys.readouterr().err == "once\n"


def test_a_quiet_console_still_leaves_a_full_log_and_a_resume_appends(tmp_path, capsys):
    for message in ("first start", "second start"):
        with console_log("error"), run_log(tmp_path, {}, "error"):
            logger.info(message)
    text = (tmp_path / "run.log").read_text()
    assert capsys.readouterr().err == ""
    assert text.count("first start") == text.count("second start") == 1


def test_secrets_reach_neither_the_log_nor_the_console(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-environment")
    with console_log("info"), run_log(tmp_path, {"api_key": "from-the-settings", "url": "http://a:in-a-url@b"}, "info"):
        try:
            raise ValueError("from-the-environment")
        except ValueError:
            logger.exception("sent %s", "from-the-settings")
    for text in ((tmp_path / "run.log").read_text(), capsys.readouterr().err):
        assert "ValueError: ***" in text and "sent ***" in text
        assert "from-the" not in text and "in-a-url" not in text


def test_the_log_rotates_and_each_file_has_the_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.report.run_log.MAX_BYTES", 1000)
    with run_log(tmp_path, {"seed": 7}, "info"):
        for line in range(200):
            logger.info("line %d", line)
    files = list(tmp_path.iterdir())
    assert len(files) == BACKUPS + 1
    assert all("seed: 7" in file.read_text() and file.stat().st_size <= 1000 for file in files)
    assert (tmp_path / "run.log").read_text().endswith("line 199\n")
