"""Programs whose sizes change from call to call. The CPU device gets small ones."""

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .models import imported

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
Calls = list[Callable[[], Tensor]]


class Setting(NamedTuple):
    device: torch.device
    compile: Compile
    is_exact: bool = False  # Then it computes in float64, from the same rounded weights.

    def by_device(self, on_gpu: Any, on_cpu: Any) -> Any:
        return on_gpu if self.device.type == "cuda" else on_cpu

    @property
    def num_calls(self) -> int:
        return self.by_device(200, 4)

    def placed(self, x: Any, dtype: torch.dtype) -> Any:
        return x.to(self.device, dtype).to(torch.float64 if self.is_exact else dtype)

    def tokens(self, *shape: int) -> Tensor:
        return torch.randint(99, shape).to(self.device)


def _embed(setting: Setting, rng: random.Random) -> Calls:
    """A small BERT embeds batches of 12 to 256 tokens."""
    transformers = imported("transformers")
    width, layers, batch, longest = setting.by_device((384, 6, 32, 256), (96, 1, 2, 16))
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": 4 * width}
    model = transformers.BertModel(transformers.BertConfig(**sizes))
    model = setting.compile(setting.placed(model, torch.half).eval())

    def embedded(tokens: Tensor) -> Tensor:
        return model(tokens, attention_mask=(tokens > 4).long()).last_hidden_state

    lengths = (rng.randint(12, longest) for _ in range(setting.num_calls))
    return [functools.partial(embedded, setting.tokens(batch, length)) for length in lengths]


def _llama(setting: Setting) -> Any:
    transformers = imported("transformers")
    width, inner, layers, words = setting.by_device((576, 1536, 8, 32000), (144, 64, 1, 100))
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
    )
    return setting.placed(transformers.LlamaForCausalLM(config), torch.bfloat16).eval()


def _generate(setting: Setting, _: random.Random) -> Calls:
    """A small Llama takes a prompt, and then adds one token at a time to a cache that grows."""
    model, caches = setting.compile(_llama(setting)), []

    def logits(tokens: Tensor) -> Tensor:
        if tokens.shape[1] > 1:
            caches[:] = [imported("transformers").DynamicCache()]
        return model(tokens, past_key_values=caches[0]).logits

    lengths = [20] + [1] * (setting.num_calls - 1)
    return [functools.partial(logits, setting.tokens(1, length)) for length in lengths]


def _graphs(setting: Setting, rng: random.Random) -> Calls:
    """A round of messages and its gradients, on graphs of 500 to 5,000 nodes."""
    message, update = (setting.placed(nn.Linear(n, 64), torch.float32) for n in (128, 64))

    @setting.compile
    def loss(x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        sent = message(torch.cat([x[sources], x[targets]], 1)).relu()
        summed = torch.zeros_like(x).index_add(0, targets, sent)
        return functional.layer_norm(update(summed), (64,)).square().mean()

    def trained(*graph: Tensor) -> Tensor:
        with torch.enable_grad():
            (value := loss(*graph)).backward()
        return value.detach()

    calls: Calls = []
    least = setting.by_device(500, 5)
    for _ in range(setting.num_calls):
        nodes, edges = rng.randint(least, 10 * least), rng.randint(10 * least, 100 * least)
        ends = (torch.randint(nodes, (edges,)).to(setting.device) for _ in range(2))
        x = setting.placed(torch.randn(nodes, 64), torch.float32)
        calls.append(functools.partial(trained, x, *ends))
    return calls


def _images(setting: Setting, rng: random.Random) -> Calls:
    """A network of ten convolutions classifies photographs of 160 to 512 pixels a side."""
    widths = setting.by_device((32, 32, 64, 64, 128, 128, 256, 256, 512, 512), (8, 8))
    layers = []
    for number, (before, width) in enumerate(zip((3, *widths), widths, strict=False)):
        layers += [nn.Conv2d(before, width, 3, 2 - number % 2, 1), nn.BatchNorm2d(width), nn.SiLU()]
    model = nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 100)
    )
    model = setting.placed(model, torch.half).to(memory_format=torch.channels_last)
    model = setting.compile(model.eval())
    sides = setting.by_device((160, 512), (17, 24))
    shapes = ((1, rng.randint(*sides), rng.randint(*sides), 3) for _ in range(setting.num_calls))
    images = (setting.placed(torch.randn(shape), torch.half) for shape in shapes)
    return [functools.partial(model, image.permute(0, 3, 1, 2)) for image in images]


def _tokens(setting: Setting, _: random.Random) -> Calls:
    """`generate` gives 200 tokens with its default cache. It returns the first token's logits."""
    model, count = _llama(setting), setting.num_calls
    model.forward = setting.compile(model.forward)
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    prompt = setting.tokens(1, 20) + 1
    return [lambda: model.generate(prompt, **options).logits[0].to(model.dtype)]


CASES = {"embed": _embed, "generate": _generate, "graphs": _graphs, "images": _images}
CASES["generate/200-tokens"] = _tokens


def calls_of(name: str, setting: Setting) -> Calls:
    """They run in order. Weights and inputs are the same each time."""
    torch.manual_seed(0)
    return CASES[name](setting, random.Random(0))
