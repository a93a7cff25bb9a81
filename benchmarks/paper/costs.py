"""``python -m benchmarks.paper.costs``: count the operations of a plain run of each workload."""

import json

from benchmarks.options import RESULTS
from benchmarks.paper.catalogue import WORKLOADS

if __name__ == "__main__":
    counts = {name: w.operations() for name, w in WORKLOADS.items() if w.operations}
    (RESULTS / "paper-costs.json").write_text(json.dumps(counts, indent=1) + "\n")
