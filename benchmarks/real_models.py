"""Well-known models, from their configurations and with random weights, and batches for them."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import models

GPT2_WORDS = 50_257
BERT_WORDS = 30_522
LLAMA_WORDS = 128_256
_IGNORED = -100


def resnet(name: str, classes: int) -> nn.Module:
    import torchvision

    model = torchvision.models.get_model(name, num_classes=classes)
    return model.to(memory_format=torch.channels_last)


def images(size: int, side: int, classes: int, count: int) -> list[tuple[Tensor, Tensor]]:
    return [
        (
            torch.randn(size, 3, side, side).contiguous(memory_format=torch.channels_last),
            torch.randint(classes, (size,)),
        )
        for _ in range(count)
    ]


class TokenLogits(nn.Module):
    """A Hugging Face model as `models.cross_entropy` calls one: tokens in, a row for each out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.train()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens).logits.flatten(0, 1)


def gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return TokenLogits(GPT2LMHeadModel(GPT2Config(use_cache=False)))


def bert() -> nn.Module:
    from transformers import BertConfig, BertForMaskedLM

    return TokenLogits(BertForMaskedLM(BertConfig(use_cache=False)))


def masked_texts(size: int, length: int, count: int) -> list[tuple[Tensor, Tensor]]:
    """As in BERT's pretraining, 15% of the tokens have a target."""
    return [
        (tokens, targets.masked_fill(torch.rand(size, length) >= 0.15, _IGNORED))
        for tokens, targets in models.texts(size, length, BERT_WORDS, count)
    ]


def small_bert() -> nn.Module:
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    # Without dropout, so that the contenders' losses can be compared.
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = BertConfig(num_hidden_layers=4, use_cache=False, **sizes, **dropouts)
    return TokenLogits(BertForMaskedLM(config))


class SmallViT(nn.Module):
    def __init__(self) -> None:
        from transformers import ViTConfig, ViTForImageClassification

        super().__init__()
        sizes = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}
        config = ViTConfig(num_hidden_layers=6, image_size=32, patch_size=4, num_labels=10, **sizes)
        self.model = ViTForImageClassification(config).train()

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits


def llama_with_lora(layers: int = 16) -> Any:
    """Llama 3.2 1B's shape, frozen in bfloat16, with float32 adapters on its attention."""
    import peft
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=LLAMA_WORDS,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    adapters = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]
    )
    base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return TokenLogits(peft.get_peft_model(base, adapters))
