"""Hugging Face's architectures, each built small from its config, with a batch for each seed."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch

WORDS, IMAGE_TOKEN = 24, 23
TEXT = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "output_router_logits": True}
BOTH = {"vocab_size": WORDS, "d_model": 16, "decoder_start_token_id": 1}
BOTH |= {key: TEXT[key] for key in ("pad_token_id", "bos_token_id", "eos_token_id")}
STACKS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
T5 = BOTH | {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
RESNET = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
SPEECH = TEXT | {
    "conv_dim": [8, 8],
    "conv_kernel": [4, 2],
    "conv_stride": [2, 2],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_length": 2,
    "apply_spec_augment": False,
    "ctc_loss_reduction": "mean",
}


def text(size=8, length=8):
    mask = (torch.arange(length) < length - torch.arange(size)[:, None] % 3).long()
    words = torch.randint(3, IMAGE_TOKEN, (size, length)) * mask
    return {"input_ids": words, "attention_mask": mask, "labels": words.where(mask == 1, -100)}


def classes():
    return {"labels": torch.randint(2, (8,))}


def pixels():
    return {"pixel_values": torch.randn(8, 3, 8, 8)}


def sentences():
    return text() | classes()


def images():
    return pixels() | classes()


def speech():
    mask = (torch.arange(128) < 128 - 8 * torch.arange(8)[:, None]).long()
    return {"input_values": torch.randn(8, 128), "attention_mask": mask, "labels": text()["labels"]}


def spectrograms():
    return {"input_features": torch.randn(8, 8, 16), "labels": text()["labels"]}


def pairs():
    batch = text() | pixels() | {"return_loss": True}
    del batch["labels"]
    return batch


def illustrated():
    batch = text() | pixels()
    batch["input_ids"][:, :4], batch["labels"][:, :4] = IMAGE_TOKEN, -100
    return batch


def boxes():
    def objects():
        return {"class_labels": torch.randint(2, (2,)), "boxes": torch.rand(2, 4) / 4 + 0.3}

    return pixels() | {"labels": [objects() for _ in range(8)]}


class Architecture(NamedTuple):
    kind: str
    cls: str
    settings: dict
    make_batch: Callable

    def build(self, **changes):
        import transformers

        torch.manual_seed(1)
        cls = getattr(transformers, self.cls)
        config = cls.config_class(**copy.deepcopy(self.settings))
        _without_dropout(config)
        config.update(changes)
        return cls(config).train()

    def with_two_layers(self):
        """The last layer has other live rows than those before it."""
        counts = ("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers")
        return self._replace(settings=self.settings | {x: 2 for x in counts if x in self.settings})

    def batch(self, seed):
        torch.manual_seed(seed)
        return self.make_batch()


def _without_dropout(config):
    """A hand-written loop draws other numbers."""
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
        elif hasattr(value, "model_type"):
            _without_dropout(value)


def _of(kind, make_batch, **architectures):
    return {
        cls: Architecture(kind, cls, settings, make_batch)
        for cls, settings in architectures.items()
    }


_RELATIVE = {"relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]}
_LATENT = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 8)
_LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "num_key_value_heads": 2}
_GROUPS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
_GROUPS |= {"first_k_dense_replace": 0, "moe_intermediate_size": 8}
_TOWERS = {"text_config": TEXT, "vision_config": VISION}
_ALL = [
    _of(
        "Decoder",
        text,
        GPT2LMHeadModel=TEXT,
        GPTNeoXForCausalLM=TEXT,
        OPTForCausalLM=TEXT | {"ffn_dim": 16, "word_embed_proj_dim": 16},
        LlamaForCausalLM=DECODER,
        MistralForCausalLM=DECODER | {"sliding_window": 4},
        Qwen3ForCausalLM=DECODER,
        Gemma2ForCausalLM=DECODER | {"sliding_window": 4},
        FalconForCausalLM=TEXT,
        MambaForCausalLM=TEXT | {"state_size": 4},
        Phi3ForCausalLM=DECODER,
    ),
    _of(
        "Mixture of experts",
        text,
        MixtralForCausalLM=EXPERTS | {"num_local_experts": 4},
        Qwen3MoeForCausalLM=EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8},
        DeepseekV3ForCausalLM=TEXT | _LATENT | _GROUPS,
        OlmoeForCausalLM=EXPERTS | {"num_experts": 4},
        GptOssForCausalLM=EXPERTS | {"num_local_experts": 4, "sliding_window": 4},
    ),
    _of(
        "Encoder",
        sentences,
        BertForSequenceClassification=TEXT,
        DebertaV2ForSequenceClassification=TEXT | _RELATIVE | {"pooler_hidden_size": 16},
    ),
    _of(
        "Encoder",
        text,
        RobertaForMaskedLM=TEXT,
        DistilBertForMaskedLM=TEXT | {"hidden_dim": 16},
        ModernBertForMaskedLM=TEXT | {"cls_token_id": 1, "sep_token_id": 2},
    ),
    _of(
        "Encoder-decoder",
        text,
        T5ForConditionalGeneration=T5,
        BartForConditionalGeneration=BOTH | STACKS | {"max_position_embeddings": 16},
    ),
    _of(
        "Vision",
        images,
        ViTForImageClassification=VISION,
        SwinForImageClassification={"image_size": 8, "patch_size": 2, "embed_dim": 8}
        | {"depths": [2], "num_heads": [2], "window_size": 2},
        Dinov2ForImageClassification=VISION,
        ResNetForImageClassification=RESNET,
        ConvNextForImageClassification={"num_stages": 1, "hidden_sizes": [8], "depths": [1]},
    ),
    _of(
        "Vision",
        boxes,
        DetrForObjectDetection=STACKS
        | {"d_model": 16, "num_queries": 4, "num_labels": 2}
        | {"backbone_config": RESNET | {"model_type": "resnet", "out_features": ["stage1"]}},
    ),
    _of("Audio", speech, Wav2Vec2ForCTC=SPEECH, HubertForCTC=SPEECH),
    _of(
        "Audio",
        spectrograms,
        WhisperForConditionalGeneration=BOTH
        | STACKS
        | {"num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 8},
    ),
    _of("Multimodal", pairs, CLIPModel=_TOWERS | {"projection_dim": 8}, SiglipModel=_TOWERS),
    _of(
        "Multimodal",
        illustrated,
        LlavaForConditionalGeneration={
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": IMAGE_TOKEN,
            "vision_feature_layer": -1,
        },
    ),
]
ARCHITECTURES = {name: one for group in _ALL for name, one in group.items()}
