"""Runs PyTorch's attention kernels on a rank that holds some of the queries, and all the keys.

Under a causal mask, the scores that a rank needs are cut into *blocks*: rectangles, which need no such mask,
and a triangle beside each run of consecutive queries. Forward merges a query's blocks by their log-sum-exps.
Backward is given the merged ones, and adds up the blocks' gradients.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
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


class _Part(NamedTuple):
    """What forward gives for some queries."""

    out: Tensor
    log_sum: Tensor
    bookkeeping: list[Any]
    """The kernel's further results, which backward only hands back to it."""
    queries: slice


def has_padded_log_sums(op: Any) -> bool:
    """Says whether the kernel's log-sum-exp is longer than its queries, so that no split can divide it."""
    return "efficient" in op.name()


def _aligns_ends(op: Any) -> bool:
    """Says whether the kernel's causal mask lets its last query see the last key, as CUDA's flash does."""
    return op.name().removesuffix("_backward") == "aten::_scaled_dot_product_flash_attention"


def launches_for_each_run(op: Any) -> int:
    """Returns about how many kernels a causal pass launches for one run of queries."""
    return 4 if _aligns_ends(op) else 17


def forward(site: Site, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    arguments, blocks = _by_name(site, args, kwargs), _blocks_of(site)
    parts = (_forward_in(block, site, arguments) for block in blocks)
    if not site.call.is_causal or _aligns_ends(site.call.op):  # Each query is in one block.
        results = list(parts)
        out, log_sum = _joined([part.out for part in results]), _joined([part.log_sum for part in results])
        bookkeeping = results[0].bookkeeping
    else:
        out, log_sum, bookkeeping, _ = _merged(parts, site.operands[0].shape[_SEQUENCE])
    shape = site.results[1].shape
    if has_padded_log_sums(site.call.op):
        log_sum = _term_of_whole(log_sum, site.operands[0], shape)
    return out, log_sum.view(shape), *bookkeeping


def _forward_in(block: _Block, site: Site, arguments: dict[str, Any]) -> _Part:
    for_block = _for_block(arguments, block)
    out, log_sum, *bookkeeping = _call(site, for_block)
    log_sum = log_sum.flatten(_SEQUENCE)[..., : out.shape[_SEQUENCE]]
    if arguments["is_causal"]:
        log_sum = _without_blind_queries(log_sum, for_block)
    return _Part(out, log_sum, bookkeeping, block.queries)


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
    for block in _blocks_of(site):
        for total, rows, term in zip(totals, (block.queries, block.keys, block.keys), gradients_in(block)):
            if term is not None:
                total[:, :, rows] += term
    returned = zip([*totals, None], site.call.returns)
    return tuple(None if meta is None else total for total, meta in returned)


def _by_name(site: Site, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(site.call.arguments, argument_values(site.call.op, args, kwargs)))


def _call(site: Site, arguments: dict[str, Any]) -> Any:
    args, kwargs = split_arguments(site.call.op, list(arguments.values()))
    return site.call.op(*args, **kwargs)


def _blocks_of(site: Site) -> list[_Block]:
    if not site.call.is_causal:
        return [_Block(slice(None), slice(None), is_causal=False)]
    runs = runs_of(site.operands[0], _SEQUENCE)
    if not _aligns_ends(site.call.op):
        return list(_causal_blocks(runs, first_query=0, first_key=0))
    ends = itertools.accumulate(map(len, runs))
    return [
        _Block(slice(end - len(run), end), slice(0, run.stop), is_causal=True) for run, end in zip(runs, ends)
    ]


def _causal_blocks(runs: Sequence[range], first_query: int, first_key: int) -> Iterator[_Block]:
    """Covers what these runs see from `first_key` on. It halves them, since large blocks run fastest."""
    queries, start = slice(first_query, first_query + sum(map(len, runs))), runs[0].start
    if first_key < start:
        yield _Block(queries, slice(first_key, start), is_causal=False)
    if len(runs) == 1:
        yield _Block(queries, slice(start, runs[0].stop), is_causal=True)
        return
    earlier, later = runs[: len(runs) // 2], runs[len(runs) // 2 :]
    yield from _causal_blocks(earlier, first_query, start)
    yield from _causal_blocks(later, first_query + sum(map(len, earlier)), start)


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


def _merged(parts: Iterator[_Part], n_queries: int) -> _Part:
    """Combines the results of blocks that share queries, in the dtype of the log-sum-exp."""
    first = next(parts)
    out = _for_all_queries(first.out, n_queries, first.log_sum.dtype).zero_()
    log_sum = _for_all_queries(first.log_sum, n_queries, first.log_sum.dtype).fill_(-math.inf)
    for part in itertools.chain([first], parts):
        so_far = log_sum[:, :, part.queries]
        so_far.copy_(torch.logaddexp(so_far, part.log_sum))
        share = torch.where(part.log_sum == -math.inf, 0, (part.log_sum - so_far).exp())
        out[:, :, part.queries].lerp_(part.out.to(out.dtype), share.unsqueeze(-1))
    log_sum.masked_fill_(log_sum == -math.inf, 0)
    return _Part(out.to(first.out.dtype), log_sum, first.bookkeeping, slice(None))


def _for_all_queries(x: Tensor, n_queries: int, dtype: torch.dtype) -> Tensor:
    """Allocates a result like a block's, with its order of dimensions in memory, for all a rank's queries."""
    shape = *x.shape[:_SEQUENCE], n_queries, *x.shape[_SEQUENCE + 1 :]
    return torch.empty_permuted(shape, memory_order(x.stride()), dtype=dtype, device=x.device)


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
