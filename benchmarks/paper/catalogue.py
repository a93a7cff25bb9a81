"""Every workload, by name."""

from benchmarks.paper import classification, few_shot, generation, graphs, lenet, scope, text

WORKLOADS = {
    name: workload
    for domain in (lenet, classification, graphs, few_shot, generation, text, scope)
    for name, workload in domain.WORKLOADS.items()
}
