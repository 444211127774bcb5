"""Runs PyTorch's attention kernels on a rank that holds some of the queries, and all the keys.

Most kernels' causal mask starts at their first query and key. So each run of consecutive queries meets two
*blocks* of keys: those before it, with no such mask, and those beside it, with one. Later keys are skipped.
Forward merges the blocks by their log-sum-exps. Backward is given the merged ones, and adds up gradients.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.ops import argument_values, split_arguments
from funcpar.core.layout import Piece, memory_order
from funcpar.ops.pieces import positions_of, runs_of
from funcpar.rules.notation import Site

_SEQUENCE = 2
_ROWS_OF_EFFICIENT = 32
"""The memory-efficient kernel pads its log-sum-exp with infinities, to a multiple of this many queries."""
_MASKS = ("attn_mask", "attn_bias")


class _Block(NamedTuple):
    """Some of a rank's queries, and keys that they may see."""

    queries: slice
    keys: slice
    is_causal: bool


def has_padded_log_sums(op: Any) -> bool:
    """Says whether the kernel's log-sum-exp is longer than its queries, so that no split can divide it."""
    return "efficient" in op.name()


def _aligns_ends(op: Any) -> bool:
    """Says whether the kernel's causal mask lets its last query see the last key, as CUDA's flash does."""
    return op.name().removesuffix("_backward") == "aten::_scaled_dot_product_flash_attention"


def launches_for_each_run(op: Any) -> int:
    """Returns about how many kernels a causal pass launches for one run of queries."""
    return 4 if _aligns_ends(op) else 14


def forward(site: Site, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    arguments, piece = _by_name(site, args, kwargs), site.operands[0]
    outs, log_sums = [], []
    for blocks in _blocks_by_run(site):
        parts = []
        for block in blocks:
            for_block = _for_block(arguments, block)
            out, log_sum, *bookkeeping = _call(site, for_block)
            log_sum = log_sum.flatten(_SEQUENCE)[..., : out.shape[_SEQUENCE]]
            if len(blocks) > 1:
                log_sum = _without_blind_queries(log_sum, for_block)
            parts.append((out, log_sum))
        out, log_sum = _merged(*parts) if len(parts) > 1 else parts[0]
        outs.append(out)
        log_sums.append(log_sum)

    log_sum, shape = _joined(log_sums), site.results[1].shape
    if has_padded_log_sums(site.call.op):
        log_sum = _term_of_whole(log_sum, piece, shape)
    return _joined(outs), log_sum.view(shape), *bookkeeping


def backward(site: Site, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    arguments, piece = _by_name(site, args, kwargs), site.operands[0]
    grad_name, is_padded = next(iter(arguments)), has_padded_log_sums(site.call.op)
    log_sum = arguments["logsumexp"]
    if is_padded:
        log_sum = log_sum.index_select(_SEQUENCE, positions_of(piece, _SEQUENCE, log_sum.device))

    def gradients_in(block: _Block) -> Any:
        for_block = _for_block(arguments, block)
        for name in grad_name, "out":
            for_block[name] = arguments[name][:, :, block.queries]
        rows = log_sum[:, :, block.queries]
        if is_padded:
            rows = F.pad(rows, (0, -rows.shape[_SEQUENCE] % _ROWS_OF_EFFICIENT), value=math.inf)
        return _call(site, for_block | {"logsumexp": rows.clone(memory_format=torch.contiguous_format)})

    if not arguments["is_causal"]:
        return tuple(gradients_in(_Block(slice(None), slice(None), is_causal=False)))
    totals = [torch.zeros_like(arguments[name]) for name in ("query", "key", "value")]
    for blocks in _blocks_by_run(site):
        for block in blocks:
            for total, rows, term in zip(
                totals, (block.queries, block.keys, block.keys), gradients_in(block)
            ):
                if term is not None:
                    total[:, :, rows] += term
    returned = zip([*totals, None], site.call.returns)
    return tuple(None if meta is None else total for total, meta in returned)


def _by_name(site: Site, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(site.call.arguments, argument_values(site.call.op, args, kwargs)))


def _call(site: Site, arguments: dict[str, Any]) -> Any:
    args, kwargs = split_arguments(site.call.op, list(arguments.values()))
    return site.call.op(*args, **kwargs)


def _blocks_by_run(site: Site) -> list[list[_Block]]:
    if not site.call.is_causal:
        return [[_Block(slice(None), slice(None), is_causal=False)]]
    found, first = [], 0
    for run in runs_of(site.operands[0], _SEQUENCE):
        rows = slice(first, first + len(run))
        if run.start == 0 or _aligns_ends(site.call.op):
            found.append([_Block(rows, slice(0, run.stop), is_causal=True)])
        else:
            before = _Block(rows, slice(0, run.start), is_causal=False)
            found.append([before, _Block(rows, slice(run.start, run.stop), is_causal=True)])
        first = rows.stop
    return found


def _for_block(arguments: dict[str, Any], block: _Block) -> dict[str, Any]:
    query, key = arguments["query"][:, :, block.queries], arguments["key"][:, :, block.keys]
    changed = {
        "query": query,
        "key": key,
        "value": arguments["value"][:, :, block.keys],
        "is_causal": block.is_causal,
        "compute_log_sumexp": True,
        "max_q": query.shape[_SEQUENCE],
        "max_k": key.shape[_SEQUENCE],
    }
    for name in _MASKS:
        if arguments["is_causal"] and arguments.get(name) is not None:
            # It has one row for all the queries. The copy gives it an address that the kernel takes.
            changed[name] = arguments[name][..., block.keys].clone(memory_format=torch.contiguous_format)
    return {name: changed.get(name, value) for name, value in arguments.items()}


def _without_blind_queries(log_sum: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Gives -inf to each query from which the mask hides a block's every key. The kernels give it 0."""
    mask = next((arguments[name] for name in _MASKS if arguments.get(name) is not None), None)
    if mask is None:
        return log_sum
    is_visible = mask[..., 0, :] != -math.inf
    sees_any = is_visible.cumsum(-1) > 0 if arguments["is_causal"] else is_visible.any(-1, keepdim=True)
    return torch.where(sees_any, log_sum, -math.inf)


def _merged(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the result and log-sum-exp of the same queries over the keys of two blocks."""
    (first_out, first_log_sum), (second_out, second_log_sum) = first, second
    log_sum = torch.logaddexp(first_log_sum, second_log_sum)
    log_sum = log_sum.masked_fill(log_sum == -math.inf, 0)
    second_share = (second_log_sum - log_sum).exp().unsqueeze(-1)
    return first_out.lerp(second_out, second_share.to(first_out.dtype)), log_sum


def _joined(runs: Sequence[Tensor]) -> Tensor:
    """Joins the runs' results, and keeps their order of dimensions in memory."""
    if len(runs) == 1:
        return runs[0]
    order = memory_order(runs[0].stride())
    joined = torch.cat([run.permute(order) for run in runs], order.index(_SEQUENCE))
    return joined.permute([order.index(dim) for dim in range(len(order))])


def _term_of_whole(log_sum: Tensor, queries: Piece, shape: Sequence[int]) -> Tensor:
    """Returns a rank's term of a padded log-sum-exp: its own queries' entries, and zeros for the others."""
    term = log_sum.new_zeros(shape)
    if shape[_SEQUENCE]:  # It is empty if there is no backward pass.
        term[..., queries.whole[_SEQUENCE] :] = math.inf
        term.index_copy_(_SEQUENCE, positions_of(queries, _SEQUENCE, term.device), log_sum)
    return term
