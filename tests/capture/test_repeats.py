"""What a forward pass repeats is computed once, and the gradients of a tensor's slices are joined."""

import torch
from torch.testing import assert_close

import funcpar
from funcpar import Mesh
from tests.models.test_language_models import op_counts


def counts_of(fn, *args):
    sharded = funcpar.shard(fn, Mesh(a=2))
    assert_close(sharded(*args), fn(*args))
    return op_counts(sharded.plan(*args))


def test_only_masks_and_casts_of_activations_are_shared():
    def fn(x, mask):
        for _ in range(3):
            x = (
                x.sin()
                + x.sin()
                + torch.where(mask, 0.0, -1.0)
                + torch.where(mask, -0.0, -1.0).reciprocal().sign()
            )
            x = x.double().sum(0) + x.double()
            x = x.float()
        return x

    counts = counts_of(fn, torch.randn(4, 3), torch.rand(4, 3) > 0.5)
    assert (counts["where"], counts["sin"], counts["_to_copy"]) == (2, 6, 6)


def test_results_and_random_numbers_are_not_shared():
    def fn(index):
        return (index + 1).view(2, 2), (index + 1).view(4), torch.rand(4) - torch.rand(4)

    first, second, noise = funcpar.shard(fn, Mesh(a=1))(torch.arange(4))
    first.zero_()
    assert second.tolist() == [1, 2, 3, 4] and noise.any()


def test_slices_that_cover_a_tensor_get_one_cat_for_their_gradients():
    def gradient_of(*slices):
        return torch.func.grad(
            lambda x: sum((x[:, each] * (i + 1)).sin().sum() for i, each in enumerate(slices))
        )

    x = torch.randn(4, 6)
    counts = counts_of(gradient_of(slice(2, -1), slice(0, 2), slice(-1, None)), x)
    assert (counts["cat"], counts["slice_backward"]) == (1, 0)
    assert not counts_of(gradient_of(slice(0, 4), slice(3, 6)), x)["cat"]
    assert not counts_of(gradient_of(slice(0, 2), slice(3, 6)), x)["cat"]
