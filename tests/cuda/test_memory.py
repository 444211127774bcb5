"""Plans against PyTorch's caching allocator."""

import contextlib
import gc

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import funcpar
from funcpar import Mesh, shard, shard_module
from tests.mock_gpu.values import without_values
from tests.mock_gpu.world import as_rank_0_of
from tests.ranks import run_on_ranks

MIB, GIB = 2**20, 2**30


@contextlib.contextmanager
def allocator_limited_to(size):
    """Lets the allocator take this many more bytes."""
    gc.collect()
    torch.cuda.empty_cache()
    # What an earlier test left, such as cuBLAS's workspace, may pin a segment whose gaps would be extra room.
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    gaps = [block["size"] for block in blocks if block["state"] == "inactive" and block["size"] > 2 * MIB]
    fillers = [torch.empty(gap, dtype=torch.uint8, device="cuda") for gap in sorted(gaps, reverse=True)]
    card = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / card)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        fillers.clear()


def attention(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape != k.shape)
    return out.transpose(1, 2)


def floats(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def indices(count):
    return torch.zeros(count, dtype=torch.int64, device="cuda")


KERNELS_WITH_SCRATCH = {
    "flash": lambda: (attention, [floats(4, 2048, 8, 128) for _ in "qkv"]),
    "grouped": lambda: (attention, [floats(4, 2048, heads, 128) for heads in (8, 2, 2)]),
    "efficient": lambda: (attention, [floats(4, 2048, 8, 64, dtype=torch.float32) for _ in "qkv"]),
    "embedding": lambda: (lambda w, i: F.embedding(i, w), [floats(8192, 1024), indices(16384)]),
    "softmax": lambda: (lambda x: x.softmax(-1), [floats(4096, 4096)]),
    "cross-entropy": lambda: (F.cross_entropy, [floats(4096, 8192), indices(4096)]),
    "cross-entropy in blocks": lambda: (F.cross_entropy, [floats(16384, 32768), indices(16384)]),
}


@pytest.mark.parametrize("name", KERNELS_WITH_SCRATCH)
def test_the_plan_counts_a_kernels_scratch(name):
    def gradients(cotangent, *args):
        trained = [x for x in args if x.is_floating_point()]
        return torch.func.vjp(lambda *xs: fn(*xs, *args[len(xs) :]), *trained)[1](cotangent)

    with without_values():
        fn, args = KERNELS_WITH_SCRATCH[name]()
        args = torch.empty_like(fn(*args)), *args
        sharded = shard(gradients, Mesh(a=1))
        sharded(*args)
        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated() - sum(x.nbytes for x in args)
        sharded(*args)
    allocated = torch.cuda.max_memory_allocated() - others
    assert allocated == pytest.approx(sharded.plan(*args).peak_memory, rel=0.03)


class LanguageModel(nn.Module):
    def __init__(self, words=16384, width=2048, layers=3):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 8 * width), nn.SiLU(), nn.Linear(8 * width, width))
            for _ in range(layers)
        )

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        logits = self.head(x)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten()), logits


def train(accumulated=1, **options):
    """Three steps of an ordinary loop. Returns the allocator's peak, over the plan's with the moments."""
    gc.collect()
    others, tokens = torch.cuda.memory_allocated(), indices(64 * 1024).view(64, 1024)
    with torch.device("meta"):
        model = shard_module(LanguageModel(), Mesh(data=8), (tokens,), **options)
    optimizer = torch.optim.AdamW(model.to_empty(device="cuda").parameters())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        for _ in range(accumulated):
            loss, _logits = model(tokens)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    moments = 2 * sum(x.to_local().nbytes for x in model.parameters())
    return (torch.cuda.max_memory_allocated() - others) / (model.forward.plan().peak_memory + moments)


def test_a_loop_fits_the_default_limit_but_not_a_limit_of_all_the_memory(counters):
    with as_rank_0_of(8), allocator_limited_to(7 * GIB):
        assert train() == pytest.approx(1, abs=0.03)
        assert train(accumulated=2) > 1
        with pytest.raises(torch.OutOfMemoryError):
            train(memory_limit="7GiB")


def test_a_deleted_module_frees_its_parameters():
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = shard_module(LanguageModel(64, 16, 1).cuda(), Mesh(a=2), (indices(8).view(2, 4),))
    assert torch.cuda.memory_allocated() > before
    del model
    gc.collect()
    assert torch.cuda.memory_allocated() <= before  # A cache may have dropped an earlier test's indices.


def widened(x):
    """It needs two square temporaries."""
    return (x[:, None] * x).sin().sum()


def check_error(error, *phrases):
    assert isinstance(error, funcpar.Error) and isinstance(error, torch.OutOfMemoryError), error
    for phrase in (
        "widened ran out of memory. Its plan needs",
        "memory_limit",
        "CUDA out of memory.",
        *phrases,
    ):
        assert phrase in str(error)


@pytest.mark.filterwarnings("ignore:This mesh is simulated")
@pytest.mark.parametrize(
    ("ranks", "advice"), [(1, 'such as memory_limit="'), (2, "all 2 ranks on one device")]
)
def test_running_out_of_memory_names_the_limit(ranks, advice):
    with without_values():
        x, sharded = floats(8192, dtype=torch.float32).requires_grad_(), shard(widened, Mesh(a=ranks))
        sharded.plan(x)  # or the default limit would follow the allocator's
        gc.collect()
        before = torch.cuda.memory_allocated()
        with allocator_limited_to(300 * MIB), pytest.raises(torch.OutOfMemoryError) as forward:
            sharded(x)
        assert torch.cuda.memory_allocated() < before + MIB  # though the error is still held
        loss = sharded(x)
        with allocator_limited_to(4 * MIB), pytest.raises(torch.OutOfMemoryError) as backward:
            loss.backward()
    check_error(forward.value, advice)
    check_error(backward.value, advice)


def one_rank_runs_out_of_memory():
    x, sharded = torch.ones(4096, device="cuda", requires_grad=True), shard(widened, Mesh(a=2))

    def fails(run):
        with allocator_limited_to(4 * MIB if dist.get_rank() else GIB), pytest.raises(funcpar.Error) as error:
            run()
        check_error(error.value, *([] if dist.get_rank() else ["Rank 1 failed"]))

    sharded.plan(x)
    fails(lambda: sharded(x))
    fails(sharded(x).backward)
    sharded(x).backward()
    torch.testing.assert_close(x.grad.cpu(), 2 * 4096 * torch.ones(4096).cos())


def test_every_rank_hears_that_one_ran_out_of_memory():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run_on_ranks(2, one_rank_runs_out_of_memory, backend="cpu:gloo,cuda:nccl", timeout=200)


@pytest.mark.parametrize(("planned", "used"), [(79.1, (79.1 - 0.75) * 0.9), (75, 75)])
def test_a_plan_made_for_the_whole_card_is_searched_again_under_the_default(planned, used, counters):
    """The whole card was the default of funcpar 0.1."""
    on_cpu = Mesh(a=1, device="cpu", hardware="h100")
    plan = shard(torch.sin, on_cpu, memory_limit=int(planned * GIB)).plan(torch.ones(4))
    again = shard(torch.sin, Mesh(a=1), plan=plan).plan(floats(4, dtype=torch.float32))
    assert again.memory_limit / GIB == pytest.approx(used)
