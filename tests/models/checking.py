"""Tiny transformers models that check their inputs' values, and batches for them."""

import torch

IMAGE_TOKEN = 19


def assert_positive(x):
    """It stands here because pytest rewrites the `assert` statements of a test file."""
    assert (x > 0).all(), f"the least is {x.min()}"


def llava():
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

    torch.manual_seed(0)
    sizes = dict(hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=LlamaConfig(vocab_size=20, use_cache=False, **sizes),
        image_token_index=IMAGE_TOKEN,
        vision_feature_layer=-1,
    )
    return LlavaForConditionalGeneration(config).train()


def image_batch(dtype):
    tokens = torch.randint(IMAGE_TOKEN, (3, 9))
    for row in range(3):
        tokens[row, row : row + 4] = IMAGE_TOKEN
    return dict(input_ids=tokens, pixel_values=torch.randn(3, 3, 8, 8, dtype=dtype), labels=tokens.clone())


def wav2vec2(**options):
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    torch.manual_seed(0)
    sizes = dict(hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    convolutions = dict(conv_dim=(4, 4), conv_stride=(2, 2), conv_kernel=(4, 2))
    positions = dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2)
    dropouts = {f"{name}_dropout": 0.0 for name in ("hidden", "activation", "attention", "final")}
    options = dict(layerdrop=0.0, apply_spec_augment=False) | options
    config = Wav2Vec2Config(vocab_size=6, **sizes, **convolutions, **positions, **dropouts, **options)
    return Wav2Vec2ForCTC(config).train()


def speech_batch():
    labels = torch.tensor([[1, 2, 2, 5], [3, -100, -100, -100], [4, 1, 3, -100]])
    is_sound = torch.arange(64) < torch.tensor([[64], [40], [52]])
    return dict(input_values=torch.randn(3, 64), attention_mask=is_sound.long(), labels=labels)
