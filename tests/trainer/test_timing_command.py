"""The timing command runs, and its result can be published."""

import re

from benchmarks import trainer
from benchmarks.publish.trainer import tables


def test_the_timing_command_fills_the_table(tmp_path):
    trainer.main(["--quick", "--out", str(tmp_path)])
    assert re.search(
        r"\| toy \| \d+ ms \| [+-][\d.]+% \[.*\] \| 1 \|", tables(tmp_path)["overhead"]
    )
