import torch

from funcpar.ops import ctc
from tests.rules.samples.tensors import index, t

aten = torch.ops.aten


def samples():
    batch = t(6, 5, 4).log_softmax(-1), index(3, 5, 3) + 1, index(2, 5) + 5, index(4, 5), 0, True
    yield ctc.ctc_loss, batch
    yield ctc.ctc_loss_backward, (t(5), *batch)
    for reduction in range(3):
        x, target, grad = t(5, 3).sigmoid(), t(5, 3).sigmoid(), t() if reduction else t(5, 3)
        for name, options in [
            ("mse_loss", (reduction,)),
            ("smooth_l1_loss", (reduction, 0.2)),
            ("huber_loss", (reduction, 0.2)),
            ("soft_margin_loss", (reduction,)),
            ("binary_cross_entropy", (t(3), reduction)),
        ]:
            yield getattr(aten, name).default, (x, target, *options)
            yield getattr(aten, f"{name}_backward").default, (grad, x, target, *options)
        yield aten.binary_cross_entropy_with_logits.default, (x, target, t(5, 1), t(3), reduction)
        grad, labels = t() if reduction else t(5), index(4, 5, 3) - 1
        options = index(3, 5), 1, 1.0, t(3), reduction
        yield aten.multi_margin_loss.default, (x, *options)
        yield aten.multi_margin_loss_backward.default, (grad, x, *options)
        yield aten.multilabel_margin_loss_forward.default, (x, labels, reduction)
        _, chosen = aten.multilabel_margin_loss_forward(x, labels, reduction)
        yield aten.multilabel_margin_loss_backward.default, (grad, x, labels, reduction, chosen)
