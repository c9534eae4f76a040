"""Models from public libraries, unmodified, train as they do by hand.

Those that the extra `dev` lacks are skipped. `make test-libraries` installs and runs them all.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps

CASES = {}


def case(library, compiles=True):
    def register(function):
        CASES[function.__name__] = library, function, compiles
        return function

    return register


def three(make):
    return [make() for _ in range(3)]


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def of_timm(timm, name, **options):
    images = three(lambda: (torch.randn(4, 3, 32, 32).double(), torch.randint(5, (4,))))
    return lambda: timm.create_model(name, num_classes=5, **options).double(), classify, images


@case("timm")
def timm_resnet(timm):
    return of_timm(timm, "test_resnet", drop_path_rate=0.1)


@case("timm")
def timm_efficientnet(timm):
    return of_timm(timm, "test_efficientnet", drop_rate=0.1)


@case("timm")
def timm_vit(timm):
    return of_timm(timm, "test_vit", img_size=32, drop_path_rate=0.1)


@case("timm")
def timm_convnext(timm):
    return of_timm(timm, "test_convnext")


@case("timm")
def timm_nfnet(timm):
    return of_timm(timm, "test_nfnet")


@case("diffusers")
def diffusers_unet(diffusers):
    scheduler = diffusers.DDPMScheduler(50)

    def build():
        blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
        sizes = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 2}
        return diffusers.UNet2DModel(8, **blocks, **sizes)

    def loss_fn(model, images):
        noise, times = torch.randn_like(images), torch.randint(50, (images.shape[0],))
        return F.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise)

    return build, loss_fn, three(lambda: torch.randn(2, 3, 8, 8))


@case("diffusers")
def diffusers_vae(diffusers):
    def loss_fn(model, images):
        posterior = model.encode(images).latent_dist
        return F.mse_loss(model.decode(posterior.sample()).sample, images) + posterior.kl().mean()

    def build():
        return diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2)

    return build, loss_fn, three(lambda: torch.randn(2, 3, 8, 8))


def of_pyg(pyg, network, **options):
    def graph(nodes):
        edges = torch.randint(nodes, (2, 2 * nodes))
        return pyg.data.Data(torch.randn(nodes, 4), edges, y=torch.randint(3, (1,)))

    def loss_fn(model, batch):
        nodes = model(batch.x, batch.edge_index)
        graphs = pyg.nn.global_mean_pool(nodes, batch.batch, batch.num_graphs)
        return F.cross_entropy(graphs, batch.y)

    data = [pyg.data.Batch.from_data_list([graph(5), graph(n)]) for n in (4, 6, 9)]
    return lambda: getattr(pyg.nn, network)(4, 8, 2, 3, **options), loss_fn, data


@case("torch_geometric")
def pyg_graphsage(pyg):
    return of_pyg(pyg, "GraphSAGE", dropout=0.1)


@case("torch_geometric")
def pyg_gin(pyg):
    return of_pyg(pyg, "GIN", norm="batch_norm")


@case("torch_geometric", compiles=False)
def pyg_gcn(pyg):
    return of_pyg(pyg, "GCN")


@case("torch_geometric", compiles=False)
def pyg_gcn_with_a_cache(pyg):
    build, loss_fn, data = of_pyg(pyg, "GCN", cached=True)
    return build, loss_fn, data[:1] * 3


@case("tensordict")
def tensordict_modules(tensordict):
    from tensordict.nn import TensorDictModule

    def build():
        return TensorDictModule(nn.Linear(4, 2), in_keys=[("seen", "x")], out_keys=["action"])

    def batch(size):
        items = {"seen": {"x": torch.randn(size, 4)}, "best": torch.randn(size, 2)}
        return tensordict.TensorDict(items, [size])

    def loss_fn(model, batch):
        return F.mse_loss(model(batch)["action"], batch["best"])

    return build, loss_fn, [batch(size) for size in (5, 7, 6)]


@case("mup")
def mup_readout(mup):
    def network(width):
        return nn.Sequential(nn.Linear(4, width), nn.Tanh(), mup.MuReadout(width, 3))

    def build():
        return mup.set_base_shapes(network(32), network(8), delta=network(16))

    return build, classify, three(lambda: (torch.randn(8, 4), torch.randint(3, (8,))))


@case("sentence_transformers")
def sentence_transformers_ranking(library, folder):
    import tokenizers
    import transformers
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    words = {word: at for at, word in enumerate(["[PAD]", "[UNK]", *"abcdefg"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder)

    def build():
        return MultipleNegativesRankingLoss(library.SentenceTransformer(str(folder), device="cpu"))

    texts = [["a b c", "d e", "f"], ["a b", "d e g", "f g a b"], ["g", "c c", "b a d"]]
    encode = build().model.preprocess
    data = [[encode(texts[at]), encode(texts[at - 1])] for at in range(3)]
    return build, lambda model, pair: model(pair, None), data


def of_vq(build):
    def loss_fn(model, x):
        quantized, _, commitment = model[1](model[0](x))
        return F.mse_loss(quantized, x) + commitment.sum()

    data = three(lambda: torch.randn(2, 16, 4))
    return lambda: nn.Sequential(nn.Linear(4, 4), build()), loss_fn, data


@case("vector_quantize_pytorch", compiles=False)
def vq_with_kmeans_and_expiry(vq):
    return of_vq(lambda: vq.VectorQuantize(4, 8, kmeans_init=True, threshold_ema_dead_code=2))


@case("vector_quantize_pytorch")
def vq_residual(vq):
    return of_vq(lambda: vq.ResidualVQ(dim=4, num_quantizers=2, codebook_size=8))


def of_peft(peft, config):
    import transformers

    def build():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        llama = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
        return peft.get_peft_model(transformers.LlamaForCausalLM(llama), config())

    data = three(lambda: dict.fromkeys(["input_ids", "labels"], torch.randint(20, (2, 6))))
    return build, lambda model, batch: model(**batch), data


PROMPTS = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
LAYERS = {"target_modules": ["q_proj", "v_proj"]}
PEFT = {
    "dora": ("LoraConfig", LAYERS | {"r": 2, "use_dora": True}),
    "lora_on_parameters": (
        "LoraConfig",
        {"target_modules": [], "target_parameters": ["q_proj.weight"]},
    ),
    "adalora": ("AdaLoraConfig", LAYERS | {"init_r": 4, "target_r": 2, "total_step": 9}),
    "ia3": ("IA3Config", {}),
    "loha": ("LoHaConfig", LAYERS | {"r": 2}),
    "lokr": ("LoKrConfig", LAYERS | {"r": 2}),
    "oft": ("OFTConfig", LAYERS | {"oft_block_size": 4}),
    "vera": ("VeraConfig", LAYERS | {"r": 4}),
    "ln_tuning": ("LNTuningConfig", {}),
    "prompt_tuning": ("PromptTuningConfig", PROMPTS),
    "prefix_tuning": ("PrefixTuningConfig", PROMPTS),
    "p_tuning": ("PromptEncoderConfig", PROMPTS | {"encoder_hidden_size": 8}),
}
for name, (kind, options) in PEFT.items():

    def method(peft, kind=kind, options=options):
        return of_peft(peft, lambda: getattr(peft, kind)(**options))

    CASES[f"peft_{name}"] = "peft", method, name != "lora_on_parameters"


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_parity(name, tmp_path):
    library, make, compiles = CASES[name]
    arguments = [pytest.importorskip(library), *[tmp_path] * (library == "sentence_transformers")]
    reasons = ps.testing.check_parity(*make(*arguments), backend="eager")
    assert (not reasons) == compiles, reasons


@pytest.mark.slow
def test_mups_rates_go_by_each_parameters_own_shapes():
    mup = pytest.importorskip("mup")

    def network(width):
        hidden = nn.Linear(width, width)
        return nn.Sequential(nn.Linear(4, width), hidden, nn.Tanh(), mup.MuReadout(width, 3))

    model = mup.set_base_shapes(network(32).double(), network(8), delta=network(16))
    groups = {lambda name, param: param.infshape.ninf() == 2: ps.optim.adam(0.01 / 4)}
    optimizer = ps.optim.partition(groups | {"*": ps.optim.adam(0.01)})
    init, step = ps.make_step(model, classify, optimizer)
    state, reference = init(), ps.to_module(model, init())
    by_hand = mup.MuAdam(reference.parameters(), lr=0.01)
    for batch in three(lambda: (torch.randn(8, 4).double(), torch.randint(3, (8,)))):
        state, _ = step(state, batch)
        by_hand.zero_grad()
        classify(reference, batch).backward()
        by_hand.step()
    ps.testing.assert_trees_close(dict(state.params), dict(reference.named_parameters()))
