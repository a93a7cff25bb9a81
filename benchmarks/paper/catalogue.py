"""Every workload, by name."""

from benchmarks.paper import classification, few_shot, generation, graphs, text

WORKLOADS = {
    name: workload
    for domain in (classification, graphs, few_shot, generation, text)
    for name, workload in domain.WORKLOADS.items()
}
