import gzip
import struct

import pytest
import torch

from retroopt import Comparison
from retroopt.__main__ import STUDIES, main
from retroopt._studies import catalogue, data, models
from retroopt._studies.angles import AngleLog
from retroopt._studies.training import Recipe
from tests import helpers as h

QUICK = ["--seeds", "1", "--steps", "14", "--jobs", "1"]


def write_fashion_mnist(folder, suffix=".gz", joint="-"):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        files = {
            f"images{joint}idx3": struct.pack(">4I", 0x803, 24, 28, 28)
            + bytes(range(28)) * 28 * 24,
            f"labels{joint}idx1": struct.pack(">2I", 0x801, 24) + bytes(range(8)) * 3,
        }
        for name, content in files.items():
            packed = gzip.compress(content) if suffix else content
            (folder / f"{part}-{name}-ubyte{suffix}").write_bytes(packed)


def one_line_error(arguments, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    message = (
        str(stopped.value.code) if stopped.value.code != 2 else capsys.readouterr().err.strip()
    )
    assert "\n" not in message
    return message


def test_the_main_job_writes_its_report_and_resumes_when_asked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(QUICK)
    printed = capsys.readouterr()
    arms = len(catalogue.overview(1).arms)
    assert printed.out.count(" 0/1 ") == arms
    report = tmp_path / "retroopt-results" / "overview-digits.html"
    assert f"Report: {report} " in printed.out
    assert "test_nll (lower is better)" in report.read_text(encoding="utf-8")
    for steps, reused in (("14", arms), ("15", 0)):
        main([*QUICK, "--steps", steps, "--resume"])
        assert f"Reusing {reused} of {arms} runs" in capsys.readouterr().err


@pytest.mark.parametrize("study", catalogue.ABLATIONS)
def test_each_study(study, tmp_path):
    assert study in STUDIES
    main(["ablate", study, *QUICK, "--out", str(tmp_path)])
    result = Comparison.load(tmp_path / f"{study}-digits.json")
    assert {run.status for run in result.runs} == {"finished"}
    report = (tmp_path / f"{study}-digits.html").read_text(encoding="utf-8")
    assert ("angle_term_momentum" in report) == (study == "momentum")


@pytest.mark.parametrize("momentum", [0.0, 0.9, "nesterov"])
def test_matching_keeps_the_effective_learning_rate(momentum):
    recipe = Recipe(models.mlp, 1, momentum=momentum, matched=True)
    settings = recipe.build_optimizer(models.mlp()).defaults
    assert settings["lr"] / (1 - settings["momentum"]) == pytest.approx(0.1 / (1 - 0.5))


def test_angles_on_one_sample():
    # With one sample and two classes, every gradient is a multiple of one vector.
    model, x, y, log = torch.nn.Linear(2, 2), torch.ones(1, 2), torch.tensor([0]), AngleLog()
    opt = h.wrap("retro", model, warmup=0)
    h.whole_step(opt, model, (None, x, y))
    log.measure(model, opt, x, 1 - y)
    expected = {"angle_term_task": 0, "angle_term_momentum": 180, "angle_task_momentum": 180}
    assert log.report() == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("place", [".", "raw", "FashionMNIST/raw"])
@pytest.mark.parametrize(("suffix", "joint"), [(".gz", "-"), ("", "-"), ("", ".")])
def test_fashion_mnist_as_users_have_it(tmp_path, place, suffix, joint):
    write_fashion_mnist(tmp_path / place, suffix, joint)
    splits = data.fashion_mnist(tmp_path)
    assert [len(split.labels) for split in splits] == [22, 2, 24]
    assert splits.test.inputs[3, 0, 5].tolist() == list(range(28))
    assert splits.validation.labels.tolist() == [6, 7]


def test_a_study_on_fashion_mnist(tmp_path, capsys):
    write_fashion_mnist(tmp_path)
    main(
        [
            "ablate",
            "norm",
            "--data=fashion-mnist",
            f"--data-dir={tmp_path}",
            f"--out={tmp_path}",
            *QUICK,
        ]
    )
    assert capsys.readouterr().out.count(" 0/1 ") == 3


@pytest.mark.parametrize(
    "damage",
    [
        None,
        lambda b: b[: len(b) // 2],
        lambda b: b"<html>Not found</html>",
        lambda b: b"",
        lambda b: gzip.compress(gzip.decompress(b)[:-1]),
        lambda b: gzip.compress(gzip.decompress(b)[:-1] + b"\x0a"),
    ],
)
def test_missing_or_damaged_data(tmp_path, damage, capsys):
    write_fashion_mnist(tmp_path)
    file = tmp_path / "t10k-labels-idx1-ubyte.gz"
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    message = one_line_error(
        ["ablate", "norm", "--data=fashion-mnist", f"--data-dir={tmp_path}"], capsys
    )
    assert "t10k" in message
    assert "dataset-fashion-mnist" in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("ablate speed", "momentum"),
        ("--seeds 0", "1 or more"),
        ("ablate norm --data-dir x", "--data fashion-mnist"),
        ("compare", "--help"),
    ],
)
def test_bad_options(arguments, cause, capsys):
    assert cause in one_line_error(arguments.split(), capsys)


def test_import_needs_no_extra_and_a_missing_one_is_one_line():
    blocked = ["scipy", "sklearn", "matplotlib", "joblib", "tqdm", "torch._dynamo"]
    script = (
        "import sys, torch; before = set(sys.modules); import retroopt\n"
        f"assert not (set(sys.modules) - before) & set({blocked})\n"
        "sys.modules['joblib'] = None\n"
        "from retroopt.__main__ import main; main([])"
    )
    [line] = h.python("-c", script, check=False).stderr.splitlines()
    assert "joblib" in line
    assert 'pip install ".[compare]"' in line
