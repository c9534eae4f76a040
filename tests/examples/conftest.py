import string

import pytest
import tokenizers
import torch
import transformers

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] | upper }}{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}A{% endif %}"
)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a random model, and of a tokenizer with a token for each letter."""
    folder = tmp_path_factory.mktemp("llama")
    vocabulary = {
        token: at for at, token in enumerate(["<end>", *string.ascii_letters, " ", *string.digits])
    }
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="<end>", chat_template=TEMPLATE
    )
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), **sizes, **heads)
    torch.manual_seed(0)
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder)
    return str(folder)
