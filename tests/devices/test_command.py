import json

import pytest
import torch

from benchmarks.device import __main__ as command
from benchmarks.device import checks


def test_it_reports_each_check_and_the_timings_and_fails_at_the_end(tmp_path, monkeypatch):
    two = {"random": lambda device: torch.rand(3), "audit": checks.CHECKS["audit"]}
    monkeypatch.setattr(checks, "CHECKS", two)
    with pytest.raises(SystemExit, match=r"Failed: random\. "):
        command.main(["--device", "cpu", "--quick", "--out", str(tmp_path)])
    report = json.loads((tmp_path / "device-cpu.json").read_text())
    assert "not close" in report["failed"]["random"]
    assert report["audit"] == "ok"
    assert report["mlp"]["retro step()"].endswith("%]")


def test_it_starts_nothing_once_its_time_is_up(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_LATEST_START", -1)
    command.main(["--device", "cpu", "--out", str(tmp_path)])
    skipped = json.loads((tmp_path / "device-cpu.json").read_text())["skipped"]
    assert {"audit", "lenet", "resnet-20, compiled"} <= set(skipped)


def test_without_an_accelerator_it_says_what_to_do(monkeypatch, capsys):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    with pytest.raises(SystemExit):
        command.main([])
    assert "--device cpu" in capsys.readouterr().err
