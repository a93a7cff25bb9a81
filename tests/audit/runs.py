"""Outputs to audit, with no training behind them."""

import torch

from retroopt import LabelAudit

SAMPLES, CLASSES = 300, 5
TRUE = torch.arange(SAMPLES) % CLASSES
WRONG = torch.arange(SAMPLES) % 11 == 0
LABELS = torch.where(WRONG, (TRUE + 1 + torch.arange(SAMPLES) % 3) % CLASSES, TRUE)


def batches(epochs=4, size=50, strength=6.0):
    """(output, labels, index) of a noisy model that knows the true classes."""
    generator = torch.Generator().manual_seed(0)
    made = []
    for _ in range(epochs):
        noise = torch.rand(SAMPLES, CLASSES, generator=generator)
        output = strength * torch.eye(CLASSES)[TRUE] + 3 * noise
        order = torch.randperm(SAMPLES, generator=generator)
        made += [(output[index], LABELS[index], index) for index in order.split(size)]
    return made


def fed(some_batches, audit=None, **options):
    audit = audit or LabelAudit(SAMPLES, **options)
    for batch in some_batches:
        audit.update(*batch)
    return audit


def assert_same_state(audit, other, tolerance=0.0):
    torch.testing.assert_close(audit.state_dict(), other.state_dict(), rtol=tolerance, atol=0)
