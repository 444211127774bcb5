"""Small configurations of unmodified models. Each maker takes a batch size, and returns a model, its loss and
a batch."""

import einops
import timm
import torch
import torch.nn.functional as F
import transformers
from einops.layers.torch import Rearrange, Reduce
from torch import nn

WIDE = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}


def classify(model, batch):
    out = model(batch["x"])
    return F.cross_entropy(getattr(out, "logits", out), batch["y"])


def images(size, classes=10, side=32):
    return {"x": torch.randn(size, 3, side, side), "y": torch.randint(classes, (size,))}


def next_token(model, batch):
    return F.cross_entropy(model(batch).logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten())


def padded(size, length):
    mask = torch.arange(length) < torch.randint(3, length, (size, 1))
    return {"input_ids": torch.randint(1, 211, (size, length)) * mask, "attention_mask": mask.long()}


def gpt2(size, length=16):
    config = transformers.GPT2Config(vocab_size=211, n_positions=32, n_layer=2, n_embd=96, n_head=4)
    return transformers.GPT2LMHeadModel(config).eval(), next_token, torch.randint(211, (size, length))


def bert(size, length=16):
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=211, num_labels=3, **WIDE)
    )
    return (
        model.eval(),
        lambda model, batch: model(**batch).loss,
        padded(size, length) | {"labels": torch.randint(3, (size,))},
    )


def llama(size, length=16):
    config = transformers.LlamaConfig(vocab_size=211, num_key_value_heads=2, **WIDE)
    return transformers.LlamaForCausalLM(config), next_token, torch.randint(211, (size, length))


def t5(size, length=16):
    config = transformers.T5Config(vocab_size=211, d_model=96, d_kv=24, d_ff=192, num_layers=2, num_heads=4)
    config.decoder_start_token_id = 0
    batch = padded(size, length) | {"labels": torch.randint(211, (size, length // 2))}
    return (
        transformers.T5ForConditionalGeneration(config).eval(),
        lambda model, batch: model(**batch).loss,
        batch,
    )


def vit(size):
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=10, **WIDE)
    return transformers.ViTForImageClassification(config), classify, images(size)


def resnet(size):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=10)
    return transformers.ResNetForImageClassification(config), classify, images(size)


def convnext(size):
    model = timm.create_model(
        "convnext_atto", depths=(1, 1, 1, 1), dims=(16, 32, 48, 64), num_classes=10, ls_init_value=0.5
    )
    return model, classify, images(size)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs, norm, padding="zeros"):
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode=padding), norm, nn.SiLU()
            )

        self.down = nn.ModuleList(
            [block(3, 8, nn.GroupNorm(4, 8), "reflect"), block(8, 16, nn.InstanceNorm2d(16))]
        )
        self.middle = block(16, 16, nn.GroupNorm(2, 16))
        self.widen, self.up = nn.ConvTranspose2d(16, 16, 2, 2), block(32, 8, nn.BatchNorm2d(8))
        self.head = nn.Conv2d(16, 5, 1)

    def forward(self, x):
        fine = self.down[0](x)
        coarse = self.down[1](F.max_pool2d(fine, 2))
        x = self.up(torch.cat([self.widen(self.middle(F.avg_pool2d(coarse, 2))), coarse], 1))
        return self.head(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), fine], 1))


def unet(size):
    return UNet(), classify, {"x": torch.randn(size, 3, 16, 16), "y": torch.randint(5, (size, 16, 16))}


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 16) for rows in (1001, 50, 7))
        self.history = nn.EmbeddingBag(301, 16, mode="mean")
        self.bottom = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, 16))
        self.top = nn.Sequential(nn.Linear(16 + 10, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, dense, ids, history):
        dense = self.bottom(dense)
        features = torch.stack(
            [dense, self.history(history), *(t(ids[:, i]) for i, t in enumerate(self.tables))], 1
        )
        rows, columns = torch.tril_indices(5, 5, -1)
        return self.top(torch.cat([dense, (features @ features.mT)[:, rows, columns]], 1)).squeeze(1)


def recommender(size):
    def loss(model, batch):
        return F.binary_cross_entropy_with_logits(model(*batch[:3]), batch[3])

    ids = torch.stack([torch.randint(rows, (size,)) for rows in (1001, 50, 7)], 1)
    return (
        Recommender(),
        loss,
        (torch.randn(size, 13), ids, torch.randint(301, (size, 6)), torch.rand(size).round()),
    )


class Einops(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Sequential(
            Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=8, q=8), nn.Linear(192, 96)
        )
        self.token, self.qkv = nn.Parameter(torch.randn(96)), nn.Linear(96, 288)
        self.head = nn.Sequential(Reduce("b n d -> b d", "mean"), nn.LayerNorm(96), nn.Linear(96, 10))

    def forward(self, x):
        x, _ = einops.pack([einops.repeat(self.token, "d -> b d", b=len(x)), self.patches(x)], "b * d")
        q, k, v = einops.rearrange(self.qkv(x), "b n (three h d) -> three (b h) n d", three=3, h=4)
        weights = einops.einsum(q, k, "g i d, g j d -> g i j").div(5).softmax(-1)
        return self.head(x + einops.rearrange(weights @ v, "(b h) n d -> b n (h d)", h=4))


def written_in_einops(size):
    return Einops(), classify, images(size)


def torch_transformer(size):
    layer = nn.TransformerEncoderLayer(48, 4, 96, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Flatten(2), nn.Linear(64, 48), layer, nn.Flatten(), nn.Linear(3 * 48, 10))
    return model, classify, images(size, side=8)


class Translator(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.transformer = nn.Transformer(16, 2, 1, 1, 32, dropout, batch_first=True)

    def forward(self, source, target, is_token):
        causal = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool, device=target.device).triu(1)
        return self.transformer(source, target, tgt_mask=causal, tgt_key_padding_mask=~is_token)


def translator(size, length=16):
    is_token = padded(size, length)["attention_mask"].bool()
    batch = torch.randn(size, 7, 16), torch.randn(size, length, 16), is_token
    return Translator(), lambda model, batch: model(*batch).sin().mean(), batch


SEQUENCE_MODELS = [gpt2, bert, llama, t5, translator]
MODELS = [
    gpt2,
    bert,
    llama,
    t5,
    vit,
    resnet,
    convnext,
    unet,
    recommender,
    written_in_einops,
    torch_transformer,
]
