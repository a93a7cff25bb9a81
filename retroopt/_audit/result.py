"""The result of a label audit."""

from collections.abc import Callable
from typing import Any

from retroopt._audit import report
from retroopt._audit.findings import Findings
from retroopt._files import File


class AuditResult(Findings):
    """What a :class:`LabelAudit` found. Print it for a summary.

    Each tensor is on the CPU and has one entry for each sample.

    Attributes:
        score: Higher is more suspect. It is ``-inf`` for a sample that was never seen.
        flagged: Whether the label is probably wrong.
        labels: The given label, or -1 if none came.
        alternative: The likeliest class other than the label, or -1 if there is none.
        visits: How often the sample was seen.
        forgotten: How often the model got it wrong, having got it right at the visit before.
        wrong_share: The estimated share of wrong labels among the samples seen.
        too_short: None, or why the run cannot tell: most samples were seen once, or the model did
            little better than a guess. Then nothing is flagged, and ``wrong_share`` is NaN.
        skipped: The number of outputs that were left out because they were not finite.
    """

    def to_csv(self, path: File) -> None:
        """Write one row for each sample, in the order of the data set."""
        report.write_csv(self, path)

    def to_html(
        self,
        path: File,
        show: Callable[[int], Any] | None = None,
        *,
        count: int = 60,
        title: str = "Label audit",
    ) -> None:
        """Write a self-contained page with the ``count`` most suspect samples.

        ``show`` takes a sample's index, and returns its text or its image: a PIL image, or a
        tensor or array with one, three or four channels, first or last. Images need the
        ``images`` extra.
        """
        report.write_page(self, path, show, count, title)

    def __repr__(self) -> str:
        return report.summary(self)
