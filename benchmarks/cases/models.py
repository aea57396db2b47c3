"""Whole networks of timm and transformers, with random weights. The CPU device gets small ones."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_CACHED_TOKENS, _PROMPT_TOKENS = 512, 128
_SCALES = {"weight": 0.5, "gamma": 4}  # ConvNeXt's `gamma` follows small weights.
_SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 100}


class Case:
    """`forward` is what gets compiled. `call` uses it once, and returns what is checked."""

    def __init__(self, model: Any, given: Tensor) -> None:
        self.model, self.given = model.to(given.device), given

    def to(self, dtype: torch.dtype) -> None:
        self.model.to(dtype)
        self.given = self.given.to(dtype) if self.given.is_floating_point() else self.given

    def start(self) -> None:
        """Comes before each series of calls."""

    def forward(self) -> Tensor:
        found = self.model(self.given)
        return found if isinstance(found, Tensor) else found[0]

    @torch.no_grad()
    def call(self, forward: Callable[[], Tensor]) -> Tensor:
        return forward()

    def results(self, forward: Callable[[], Tensor]) -> list[Tensor]:
        self.start()
        return [self.call(forward).clone()]


class _Decoding(Case):
    """Each call adds a token to a static cache, which starts with a prompt."""

    cache: Any = None

    def to(self, dtype: torch.dtype) -> None:
        super().to(dtype)
        self.cache = imported("transformers").StaticCache(self.model.config, _CACHED_TOKENS)
        self.token = self.given[:, :1].clone()

    @torch.no_grad()
    def start(self) -> None:
        self.cache.reset()
        self.model(self.given, past_key_values=self.cache)

    def forward(self) -> Tensor:
        return self.model(self.token, past_key_values=self.cache).logits


class _Training(Case):
    def forward(self) -> Tensor:
        return self.model(self.given, labels=self.given, use_cache=False).loss

    def call(self, forward: Callable[[], Tensor]) -> Tensor:
        self.model.zero_grad()
        (loss := forward()).backward()
        return loss.detach()

    def results(self, forward: Callable[[], Tensor]) -> list[Tensor]:
        loss = self.call(forward).to(self.model.dtype, copy=True)
        return [torch.cat([x.grad.flatten() for x in self.model.parameters()]), loss]


def imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"it needs {name}: pip install 'ptxgym[models]'") from None


@torch.no_grad()
def _vision(name: str, batch: int, is_small: bool) -> Case:
    """timm starts some scales at 0, and with those a check would not see whole layers."""
    settings = {"img_size": 32, "depth": 1} if is_small and name.startswith("vit") else {}
    model, side = imported("timm").create_model(name, **settings), 32 if is_small else 224
    for key, x in model.named_parameters():
        if most := _SCALES.get(key.rpartition(".")[2]):
            x.copy_(torch.where(x.abs().max() < 1e-3, torch.rand_like(x) * most, x))
    torch.optim.swa_utils.update_bn([torch.randn(16, 3, side, side)], model)
    images = torch.randn(min(batch, 2) if is_small else batch, 3, side, side)
    layout = {"memory_format": torch.channels_last}
    return Case(model.eval().to(**layout), images.contiguous(**layout))


def _bert(batch: int, tokens: int, is_small: bool) -> Case:
    library = imported("transformers")
    config = library.BertConfig(**_SMALL, num_hidden_layers=2) if is_small else library.BertConfig()
    shape = (min(batch, 2), 12) if is_small else (batch, tokens)
    return Case(library.BertModel(config).eval(), torch.randint(config.vocab_size, shape))


def _llama(kind: type[Case], sizes: tuple[int, ...], layers: int, is_small: bool) -> Case:
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    settings: dict[str, Any] = dict(zip((*names, "vocab_size"), sizes, strict=True))
    settings |= {"num_hidden_layers": layers, "tie_word_embeddings": True}
    settings |= {**_SMALL, "num_key_value_heads": 1, "num_hidden_layers": 2} if is_small else {}
    library, trains = imported("transformers"), kind is _Training
    model = library.LlamaForCausalLM(library.LlamaConfig(**settings)).train(trains)
    shape = (1 + trains, 12) if is_small else (8, 1024) if trains else (1, _PROMPT_TOKENS)
    return kind(model, torch.randint(settings["vocab_size"], shape))


_135M, _1B = (576, 1536, 9, 3, 49_152), (2048, 8192, 32, 8, 128_256)
CASES: dict[str, Callable[[bool], Case]] = {
    "resnet50-1": functools.partial(_vision, "resnet50", 1),
    "resnet50-64": functools.partial(_vision, "resnet50", 64),
    "mobilenetv3-64": functools.partial(_vision, "mobilenetv3_large_100", 64),
    "convnext-tiny-64": functools.partial(_vision, "convnext_tiny", 64),
    "vit-base-1": functools.partial(_vision, "vit_base_patch16_224", 1),
    "bert-1x128": functools.partial(_bert, 1, 128),
    "bert-32x512": functools.partial(_bert, 32, 512),
    "llama-135m-decode": functools.partial(_llama, _Decoding, _135M, 30),
    "llama-1b-decode": functools.partial(_llama, _Decoding, _1B, 16),
    "llama-135m-train": functools.partial(_llama, _Training, _135M, 30),
    "llama-135m-decode/3-layers": functools.partial(_llama, _Decoding, _135M, 3),
}


def case_of(name: str, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Case:
    """In any type, its weights and inputs are the same bfloat16 numbers."""
    torch.manual_seed(0)
    with device:
        case = CASES[name](device.type == "cpu")
    case.to(torch.bfloat16)
    case.to(dtype)
    return case
