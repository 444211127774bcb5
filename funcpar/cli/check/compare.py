"""Judges results by how far they are from a float64 answer, beside how far eager PyTorch is from it.

A fixed tolerance wide enough for bfloat16 after a long sum would hide real faults elsewhere. So each case's
tolerance is a multiple of eager's own error in the same precision.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from funcpar.cli.check.jobs import Outcome, Status

_TIMES_EAGERS_ERROR = 4
_LEAST_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}
"""The tolerance where eager happens to be exact: one 16-bit rounding, or a GPU's approximate `exp`."""
_MOST_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}
"""The tolerance never exceeds this, even if eager is far off, as it would be on a faulty device."""
_WORST_SHARE = 1e9
"""The share of the tolerance that stands for infinity, which JSON lacks."""

Tensors = Mapping[str, Tensor]


class Comparison:
    """Collects the comparisons of one check, and sums them up as its outcome."""

    def __init__(self) -> None:
        self._count, self._share = 0, 0.0
        self._faults: list[str] = []

    def close(self, case: str, got: Tensors, eager: Tensors, answer: Tensors, precision: torch.dtype) -> None:
        """Compares each tensor by its largest error, which shows one wrong element, and by its root mean
        square error, which shows a small bias in all. Both are relative to the answer's size."""
        for name, exact in answer.items():
            if not self._same_kind(f"{case}, {name}", got.get(name), eager[name]):
                continue
            judged = []  # for each norm, the share of the tolerance that the error takes, and a description
            for norm, order in (("largest", math.inf), ("mean", 2)):
                error, eager_error = (_error(x[name], exact, order) for x in (got, eager))
                tolerance = _LEAST_TOLERANCE[precision] + _TIMES_EAGERS_ERROR * eager_error
                tolerance = min(tolerance, _MOST_TOLERANCE[precision])
                text = (
                    f"the {norm} error is {error:.2g}; eager's is {eager_error:.2g}, which allows "
                    f"{tolerance:.2g}"
                )
                judged.append((min(error / tolerance, _WORST_SHARE), text))
            share, text = max(judged)
            self._share = max(self._share, share)
            if share > 1:
                self._faults.append(f"{case}, {name}: {text}")

    def equal(self, case: str, got: Tensor, answer: Tensor) -> None:
        """Requires a tensor to be exactly the answer."""
        if not self._same_kind(case, got, answer):
            return
        if wrong := int(torch.count_nonzero(got.cpu() != answer.cpu())):
            self._share = _WORST_SHARE
            self._faults.append(f"{case}: {wrong} of {answer.numel()} elements differ")

    def require(self, holds: bool, fault: str) -> None:
        """Records the fault unless the condition holds."""
        if not holds:
            self._faults.append(fault)

    def outcome(self, remark: str = "", **figures: object) -> Outcome:
        """Sums the comparisons up. The remark is added to the note if all passed."""
        figures = {"tensors": self._count, "share_of_tolerance": self._share, **figures}
        if self._faults:
            more = f", and {len(self._faults) - 1} more" if len(self._faults) > 1 else ""
            return Outcome(Status.WRONG, f"{self._faults[0]}{more}.", figures, "\n".join(self._faults[1:20]))
        assert self._count, "a check that compared nothing has not passed"
        closeness = f"within {self._share:.0%} of the tolerance" if self._share else "exact"
        return Outcome(Status.PASSED, f"{self._count} tensors, {closeness}. {remark}".strip(), figures)

    def _same_kind(self, case: str, got: Tensor | None, like: Tensor) -> bool:
        """Counts one comparison, and requires `got` to be there with the shape and dtype of `like`."""
        self._count += 1
        found, wanted = ("missing" if x is None else f"{x.dtype}{list(x.shape)}" for x in (got, like))
        self.require(found == wanted, f"{case}: it is {found}, but should be {wanted}")
        return found == wanted


def _error(x: Tensor, exact: Tensor, order: float) -> float:
    """Returns the norm of the difference from the exact answer, over the norm of that answer.

    It is infinite if there is a NaN, or if the answer is all zeros, which here means that the device computed
    nothing.
    """
    exact = exact.detach().double()
    difference = float(torch.linalg.vector_norm(x.detach().to(exact) - exact, order))
    size = float(torch.linalg.vector_norm(exact, order))
    error = difference / size if size else math.inf
    return math.inf if math.isnan(error) else error
