"""Makes a call's header: what each rank tells the others, so that they notice if their calls differ."""

import hashlib
from typing import NamedTuple

import torch

from funcpar.api.planning.query import PlanQuery
from funcpar.api.running.checks import check_has_data
from funcpar.api.tracing.traced import CallInputs, Traced
from funcpar.capture import TapeOrder
from funcpar.runtime import CallHeader, is_dtensor
from funcpar.runtime.ranks import Key
from funcpar.runtime.replicas import Replicas


class Retry(NamedTuple):
    """What a call keeps of its first try, if the ranks had to trace it again."""

    key: Key
    has_rank_0s_order: bool
    """Whether they did so to take rank 0's order of ops, which then is not compared again."""


class HeaderTemplate(NamedTuple):
    """The part of a header that is the same for all calls with one key."""

    fingerprint: str
    """A hash of the graph, the specs and the placements of the call's tensors."""
    plain_indices: list[int]
    """Which of the call's tensors are no DTensors, and so must be equal on all ranks."""


def header_template(traced: Traced, query: PlanQuery, call: CallInputs) -> HeaderTemplate:
    """Raises if the call cannot run, because one of its tensors has no data."""
    check_has_data(traced, call)
    placements = [x.placements if is_dtensor(x) else None for x in call.tensors]  # type: ignore[attr-defined]
    fingerprint = hashlib.sha256((query.fingerprint + repr(placements)).encode()).hexdigest()
    return HeaderTemplate(fingerprint, [index for index, each in enumerate(placements) if each is None])


def call_header(
    template: HeaderTemplate,
    traced: Traced,
    call: CallInputs,
    agreed_hash: int,
    is_module: bool,
    is_warmup: bool,
    retry: Retry | None,
) -> CallHeader:
    """The header of one call. It draws this rank's random key, which rank 0's may then replace.

    Args:
        agreed_hash: The hash of the schedule that all ranks are known to hold for this call, or 0.
    """
    low, high = 0, 0
    if retry:
        low, high = retry.key
    elif traced.signature.random_key and not is_warmup:
        low, high = torch.randint(2**32, (2,), device="cpu").tolist()
    replicas = Replicas()
    if is_module and not is_warmup:
        parameters = call.arguments.args[0]
        replicas = Replicas(list(parameters), list(parameters.values()))
    records_updates = any(update.requires_grad for update in traced.signature.updates)
    return CallHeader(
        fingerprint=f"{template.fingerprint} at {call.sizes.sizes}",
        agreed=agreed_hash,
        key=(low, high),
        plain=[(traced.input_subjects[index], call.tensors[index]) for index in template.plain_indices],
        shapes=call.arguments.describe,
        replicas=replicas,
        stores=records_updates or bool(traced.captured.state.writes.forward),
        order=_order_to_compare(traced, retry),
        is_symbolic=bool(traced.sizes),
    )


def planning_header(traced: Traced, query: PlanQuery, call: CallInputs, retry: Retry | None) -> CallHeader:
    """The header for agreeing on a plan without running it. The ranks' values may differ, or be missing."""
    fingerprint = hashlib.sha256(query.fingerprint.encode()).hexdigest()
    order = _order_to_compare(traced, retry)
    return CallHeader(
        fingerprint, agreed=0, key=(0, 0), plain=[], shapes=call.arguments.describe, order=order
    )


def _order_to_compare(traced: Traced, retry: Retry | None) -> TapeOrder | None:
    return None if retry and retry.has_rank_0s_order else traced.captured.order
