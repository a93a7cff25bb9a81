"""The table of ``docs/performance.md`` on ``LookBackTrainer``."""

import json
from pathlib import Path

from benchmarks.options import RESULTS
from benchmarks.publish.markdown import table, with_interval


def tables(folder: Path = RESULTS) -> dict[str, str]:
    if not (file := folder / "trainer-cpu.json").exists():
        return {"overhead": "No timing has been published."}
    results, rows = json.loads(file.read_text()), []
    for name, run in results["encoders"].items():
        added, *interval = (ratio - 1 for ratio in run["to_plain"])
        step = f"{1000 * run['plain_seconds']:.0f} ms"
        rows.append([name, step, with_interval(added, interval, "+.1%"), run["rounds"]])
    header = ["encoder", "plain step", "the class memory adds [95% interval]", "rounds"]
    setting = f"A batch is {results['batch']}. Measured on: {results['hardware']}."
    return {"overhead": f"{table(header, rows)}\n\n{setting}"}
