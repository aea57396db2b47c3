"""Hugging Face and timm models, unedited and strictly. `make test-models` runs them all."""

import copy
import functools

import pytest
import torch

from ptxgym.compiler.executable import loading
from ptxgym.ptx_kernels.launching import shared_device

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2}
strictly = functools.partial(
    torch.compile, backend="ptxgym", options={"strict": True}, fullgraph=True, dynamic=False
)


@pytest.fixture
def unchecked(fresh, monkeypatch):
    """The checking mode is too slow for a whole network."""
    monkeypatch.setattr(loading, "shared_device", shared_device)


def with_real_weights(test):
    return pytest.mark.long(pytest.mark.weights(pytest.mark.usefixtures("unchecked")(test)))


def tiny(name, **settings):
    model = getattr(transformers, name)
    return model(model.config_class(**settings)).eval()


def llama():
    return tiny("LlamaForCausalLM", vocab_size=100, num_key_value_heads=1, **SMALL)


def greedy_tokens_agree(model, prompt, count):
    settings = {"do_sample": False, "cache_implementation": "static", "disable_compile": True}
    settings |= {"max_new_tokens": count, "min_new_tokens": count}
    expected = model.generate(prompt, **settings)
    model.forward = strictly(model.forward)
    return model.generate(prompt, **settings).tolist() == expected.tolist()


@pytest.mark.long
def test_llama_generates_with_a_static_cache(place):
    assert greedy_tokens_agree(llama().to(place), torch.randint(100, (1, 12), device=place), 5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ResNetModel", {"depths": [1, 1], "hidden_sizes": [32, 64], "embedding_size": 16}),
        *(
            pytest.param(*x, marks=pytest.mark.long)
            for x in (
                ("BertModel", SMALL),
                ("ViTModel", {"image_size": 32, **SMALL}),
                ("ConvNextModel", {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 16, 16, 32]}),
            )
        ),
    ],
)
@torch.no_grad()
@pytest.mark.long
def test_a_network_follows_its_state_dict(place, name, settings):
    model, other = (tiny(name, **settings).to(place) for _ in range(2))
    images = torch.randn(1, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    x, ours = (torch.randint(100, (2, 12)) if "Bert" in name else images).to(place), strictly(model)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(2):
            torch.testing.assert_close(ours(x)[0], model(x)[0], atol=1e-5, rtol=1e-4)
            model.load_state_dict(other.state_dict())


@pytest.mark.long
@pytest.mark.parametrize("autocast", [False, True])
def test_llama_trains_in_bfloat16(place, autocast):
    start = llama().train().to(place, torch.float32 if autocast else torch.bfloat16)
    tokens = torch.randint(100, (2, 12), device=place)

    def losses(way):
        model = copy.deepcopy(start)
        optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
        forward, step = way(model), way(optimiser.step, fullgraph=False)
        for _ in range(10):
            with torch.autocast(tokens.device.type, torch.bfloat16, autocast):
                loss = forward(tokens, labels=tokens).loss
            loss.backward()
            step()
            optimiser.zero_grad()
            yield loss.item()

    ours, eager = list(losses(strictly)), list(losses(lambda x, **_: x))
    assert ours == pytest.approx(eager, rel=0.01) and ours[-1] < ours[0] - 0.5


def test_a_small_llamas_loss_follows_eagers_for_200_steps(place):
    if place == "cpu":
        pytest.skip("it takes too long on the CPU device")
    sizes = SMALL | {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 1}
    start = tiny("LlamaForCausalLM", vocab_size=100, **sizes).train().to(place)
    batches = torch.randint(1, 5, (200, 16, 64), device=place).cumsum(2) % 100

    def losses(way):
        model = copy.deepcopy(start)
        optimiser, forward = torch.optim.AdamW(model.parameters(), 1e-3), way(model)
        for tokens in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            yield loss.item()

    ours, eager = list(losses(strictly)), list(losses(lambda x: x))
    assert ours == pytest.approx(eager, rel=0.02) and ours[-1] < 0.4 * ours[0]


@with_real_weights
def test_smollm2_generates_the_same_twenty_tokens(place):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("A GPU is", return_tensors="pt")
    assert greedy_tokens_agree(model.to(place), prompt.input_ids.to(place), 20)


@with_real_weights
@torch.no_grad()
def test_minilm_gives_the_same_embeddings(place):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A kernel.", "Two fused kernels run."]
    model = transformers.AutoModel.from_pretrained(name).to(place)
    given = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    ours, eager = (way(**given.to(place))[0] for way in (strictly(model), model))
    torch.testing.assert_close(ours, eager, atol=2e-5, rtol=1e-4)


@with_real_weights
@torch.no_grad()
def test_resnet50_gives_the_same_top_five(place):
    model = pytest.importorskip("timm").create_model("resnet50.a1_in1k", pretrained=True).eval()
    x = torch.nn.functional.interpolate(torch.randn(1, 3, 14, 14), 224, mode="bicubic").to(place)
    ours, eager = (way(x).topk(5).indices for way in (strictly(model.to(place)), model))
    assert ours.tolist() == eager.tolist()
