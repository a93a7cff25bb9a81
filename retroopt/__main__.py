"""``python -m retroopt``: the main job, and the paper's ablations."""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

from retroopt._extras import needs_extra

STUDIES = ("momentum", "optimizer", "period", "warmup", "norm", "batch-size", "kappa")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"retroopt: {message}. See `{self.prog} --help`.\n")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _folder(text: str) -> Path:
    return Path(text).expanduser()


def _parse(arguments: list[str]) -> argparse.Namespace:
    ablate = arguments[:1] == ["ablate"]
    if ablate:
        parser = _Parser("python -m retroopt ablate", description="Run one of the paper's studies.")
        parser.add_argument("study", choices=STUDIES)
        parser.add_argument("--data", choices=("digits", "fashion-mnist"))
        parser.add_argument("--data-dir", type=_folder, help="the folder with Fashion-MNIST")
        parser.set_defaults(seeds=5)
        steps = "300; on Fashion-MNIST 70,000"
    else:
        parser = _Parser(
            "python -m retroopt",
            description="Train on handwritten digits, plain and with each wrapper.",
            epilog="For the paper's studies, see `python -m retroopt ablate --help`.",
        )
        parser.set_defaults(study=None, data_dir=None, seeds=16)
        steps = "150"
    parser.set_defaults(data="digits", out="retroopt-results")
    parser.add_argument("--seeds", type=_count, help="paired seeds (default: %(default)s)")
    parser.add_argument("--steps", type=_count, help=f"steps a run (default: {steps})")
    parser.add_argument("--jobs", type=_count, default=2, help="runs at a time (default: 2)")
    parser.add_argument(
        "--out", type=_folder, help="the folder for the report and the runs (default: %(default)s)"
    )
    parser.add_argument("--resume", action="store_true", help="reuse the runs saved in --out")
    options = parser.parse_args(arguments[ablate:])
    if options.data_dir and options.data == "digits":
        parser.error("--data-dir has no effect on the digits: add --data fashion-mnist")
    return options


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    try:
        with needs_extra("compare"):
            from retroopt._studies.commands import run

            run(options)
    except (ModuleNotFoundError, OSError, ValueError) as error:
        sys.exit("\n".join([f"retroopt: {error}", *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        sys.exit("retroopt: stopped. To go on from there, run it again with --resume.")


if __name__ == "__main__":
    main(sys.argv[1:])
