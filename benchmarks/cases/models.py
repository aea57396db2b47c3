"""Whole networks of timm, transformers and diffusers, with random weights.

The CPU device gets small ones.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_SCALES = {"weight": 0.5, "gamma": 4}  # ConvNeXt's `gamma` follows small weights.
_SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 100}
_SMALL |= {"num_hidden_layers": 2}
_SMALL_TEXT = 2, 12  # at most so many rows, of so many tokens
_LAST: dict[str, Any] = {"memory_format": torch.channels_last}


class Case:
    """`forward` is what gets compiled. `call` uses it once, and returns what is checked.

    The model takes `given`, and the `others` by name. It is timed in `dtype`, or with None as it
    was made.
    """

    is_strict = True  # whether all of it must run in PTX

    def __init__(
        self,
        model: Any,
        given: Tensor,
        *,
        dtype: torch.dtype | None = torch.bfloat16,
        **others: Any,
    ) -> None:
        self.model, self.given, self.others = model.to(given.device), given, others
        self.dtype = dtype

    def to(self, dtype: torch.dtype) -> None:
        def converted(x: Any) -> Any:
            return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x

        torch.nn.Module.to(self.model, dtype)
        self.given = converted(self.given)
        self.others = {name: converted(x) for name, x in self.others.items()}

    @property
    def has_dropout(self) -> bool:
        layers = self.model.modules()
        return any(isinstance(x, torch.nn.Dropout) and x.training and x.p for x in layers)

    def widen(self) -> None:
        """Makes it the reference."""
        self.to(torch.float32)

    def start(self) -> None:
        """Comes before each series of calls."""

    def forward(self) -> Tensor:
        found = self.model(self.given, **self.others)
        return found if isinstance(found, Tensor) else found[0]

    def mode(self) -> contextlib.AbstractContextManager[Any]:
        """What `forward` runs under."""
        return torch.no_grad()

    def call(self, forward: Callable[[], Tensor]) -> Tensor:
        with self.mode():
            return forward()

    def results(self, forward: Callable[[], Tensor]) -> list[Tensor]:
        self.start()
        return [self.call(forward).clone()]


class _Decoding(Case):
    """Each call adds a token to a static cache of some length, which starts with a prompt."""

    def __init__(self, model: Any, prompt: Tensor, length: int) -> None:
        super().__init__(model.eval(), prompt)
        self._length, self.token = length, prompt[:, :1].clone()

    def to(self, dtype: torch.dtype) -> None:
        super().to(dtype)
        self.cache = imported("transformers").StaticCache(self.model.config, self._length)

    @torch.no_grad()
    def start(self) -> None:
        self.cache.reset()
        for part in self.given.split(128, 1):
            self.model(part, past_key_values=self.cache, logits_to_keep=1)

    def forward(self) -> Tensor:
        return self.model(self.token, past_key_values=self.cache).logits


class Training(Case):
    """A step without the optimiser. Under autocast, the weights stay as they were made."""

    def __init__(self, model: Any, given: Tensor, autocast: bool = True, **others: Any) -> None:
        super().__init__(model.train(), given, dtype=None if autocast else torch.bfloat16, **others)
        self._autocast = autocast

    def widen(self) -> None:
        super().widen()
        self._autocast = False

    def mode(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.given.device.type, torch.bfloat16, enabled=self._autocast)

    def call(self, forward: Callable[[], Tensor]) -> Tensor:
        self.model.zero_grad()
        with self.mode():
            loss = forward()
        loss.backward()
        return loss.detach()

    @contextlib.contextmanager
    def _without_dropout(self) -> Iterator[None]:
        shares = {x: x.p for x in self.model.modules() if isinstance(x, torch.nn.Dropout) and x.p}
        try:
            for layer in shares:
                layer.p = 0.0
            yield
        finally:
            for layer, share in shares.items():
                layer.p = share

    def results(self, forward: Callable[[], Tensor]) -> list[Tensor]:
        """All gradients as one, and the loss, in the type in which the model computes."""
        with self._without_dropout():
            loss = self.call(forward)
        trained = [x.grad.flatten() for x in self.model.parameters() if x.requires_grad]
        dtype = torch.bfloat16 if self._autocast else trained[0].dtype
        return [torch.cat(trained).to(dtype), loss.to(dtype, copy=True)]


class ImageTraining(Training):
    def forward(self) -> Tensor:
        return functional.cross_entropy(self.model(self.given), self.others["labels"])


def imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"it needs {name}: pip install 'ptxgym[models]'") from None


@torch.no_grad()
def _images(name: str, batch: int, is_small: bool) -> tuple[Any, Tensor]:
    """timm starts some scales at 0, and with those a check would not see whole layers."""
    small = {"vit": {"img_size": 32, "depth": 1}, "swin": {"img_size": 32, "depths": (2, 1)}}
    settings = small.get(name.partition("_")[0], {}) if is_small else {}
    model, side = imported("timm").create_model(name, **settings), 32 if is_small else 224
    for key, x in model.named_parameters():
        if most := _SCALES.get(key.rpartition(".")[2]):
            x.copy_(torch.where(x.abs().max() < 1e-3, torch.rand_like(x) * most, x))
    torch.optim.swa_utils.update_bn([torch.randn(16, 3, side, side)], model)
    images = torch.randn(min(batch, 2) if is_small else batch, 3, side, side)
    return model.to(**_LAST), images.contiguous(**_LAST)


def _vision(name: str, batch: int, is_small: bool, dtype: torch.dtype = torch.bfloat16) -> Case:
    model, images = _images(name, batch, is_small)
    return Case(model.eval(), images, dtype=dtype)


def _vision_training(name: str, batch: int, is_small: bool) -> Case:
    """Where half of the ReLUs are off, a deep batch norm makes bfloat16's gradients mere noise."""
    model, images = _images(name, batch, is_small)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(layer.bias, 2)
    images = torch.randn(16, *images.shape[1:]).contiguous(**_LAST) if is_small else images
    return ImageTraining(model, images, labels=torch.randint(1000, (len(images),)))


def _transformer(kind: str, is_small: bool, small: dict[str, Any] = _SMALL, **settings: Any) -> Any:
    make = getattr(imported("transformers"), kind)
    return make(make.config_class(**(settings | small if is_small else settings))).eval()


def _tokens(model: Any, batch: int, length: int, is_small: bool) -> Tensor:
    shape = (min(batch, _SMALL_TEXT[0]), _SMALL_TEXT[1]) if is_small else (batch, length)
    return torch.randint(model.config.vocab_size, shape)


def _padding_mask(tokens: Tensor) -> Tensor:
    """Each row is at least a third full."""
    batch, length = tokens.shape
    return (torch.arange(length) < torch.randint(length // 3, length + 1, (batch, 1))).long()


def _bert(batch: int, length: int, is_small: bool) -> Case:
    model = _transformer("BertModel", is_small)
    return Case(model, _tokens(model, batch, length, is_small))


def _bert_training(is_small: bool) -> Case:
    model = _transformer("BertForSequenceClassification", is_small)
    tokens = _tokens(model, 32, 128, is_small)
    labels = torch.randint(2, (len(tokens),))
    return Training(model, tokens, attention_mask=_padding_mask(tokens), labels=labels)


def _t5(is_small: bool) -> Case:
    model = _transformer("T5EncoderModel", is_small, {"d_model": 32, "d_ff": 64, "num_layers": 2})
    tokens = _tokens(model, 32, 256, is_small)
    return Case(model, tokens, attention_mask=_padding_mask(tokens))


def _language_training(
    make: Callable[[bool], Any], shape: tuple[int, int], autocast: bool, is_small: bool
) -> Case:
    model = make(is_small)
    tokens = _tokens(model, *shape, is_small)
    return Training(model, tokens, autocast, labels=tokens, use_cache=False)


def _decoding(
    make: Callable[[bool], Any], shape: tuple[int, int], length: int, is_small: bool
) -> Case:
    model = make(is_small)
    return _Decoding(model, _tokens(model, *shape, is_small), length)


def _decoder(kind: str, sizes: tuple[int, ...], is_small: bool, **more: Any) -> Any:
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    settings = dict(zip((*names, "vocab_size", "num_hidden_layers"), sizes, strict=True))
    return _transformer(kind, is_small, _SMALL | {"num_key_value_heads": 1}, **settings, **more)


def _llama(*sizes: int) -> Callable[[bool], Any]:
    return functools.partial(_decoder, "LlamaForCausalLM", sizes, tie_word_embeddings=True)


def _qwen(layers: int) -> Callable[[bool], Any]:
    sizes = 2048, 6144, 16, 8, 32_000, layers
    return functools.partial(_decoder, "Qwen3ForCausalLM", sizes, head_dim=128)


def _gpt2(is_small: bool) -> Any:
    small = {"n_embd": 32, "n_head": 2, "n_layer": 2}
    model = _transformer("GPT2LMHeadModel", is_small, small, n_layer=6)
    model.loss_type = "ForCausalLM"  # It would warn that it guesses this, which breaks the graph.
    return model


def _lora(is_small: bool) -> Any:
    """The adapters are float32. They do not start at 0, so that all of them get a gradient."""
    peft = imported("peft")
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(_qwen(4)(is_small).bfloat16(), config)


def _prefill(is_small: bool) -> Case:
    model = _qwen(4)(is_small)
    return Case(model, _tokens(model, 1, 8192, is_small), use_cache=False, logits_to_keep=1)


def _experts(is_small: bool) -> Case:
    experts = {"moe_intermediate_size": 512, "num_experts": 32, "num_experts_per_tok": 4}
    model = _decoder("Qwen3MoeModel", (1024, 6144, 16, 4, 32_000, 4), is_small, **experts)
    case = Case(model, _tokens(model, 4, 512, is_small), use_cache=False)
    case.is_strict = False  # for its grouped matmuls
    return case


def _whisper(is_small: bool) -> Case:
    small = {"d_model": 48, "encoder_layers": 2, "encoder_ffn_dim": 64, "max_source_positions": 20}
    sizes = {"d_model": 768, "encoder_layers": 6, "encoder_ffn_dim": 3072, "decoder_layers": 1}
    heads = {"encoder_attention_heads": 12, "decoder_attention_heads": 12}
    model = _transformer("WhisperModel", is_small, small, **sizes, **heads).encoder
    return Case(model, torch.randn((2, 80, 40) if is_small else (8, 80, 3000)), dtype=torch.half)


def _unet(is_small: bool) -> Case:
    model = imported("diffusers").UNet2DConditionModel(
        block_out_channels=(32, 32, 64) if is_small else (320, 640, 1280),
        layers_per_block=1,
        cross_attention_dim=768,
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
    )
    side = 8 if is_small else 64
    others = {"timestep": torch.tensor(500), "encoder_hidden_states": torch.randn(2, 77, 768)}
    latents = torch.randn(2, 4, side, side)
    return Case(model.eval().to(**_LAST), latents, dtype=torch.half, **others, return_dict=False)


_135M, _1B = (576, 1536, 9, 3, 49_152), (2048, 8192, 32, 8, 128_256)
_partial = functools.partial
CASES: dict[str, Callable[[bool], Case]] = {
    "resnet50-1": _partial(_vision, "resnet50", 1),
    "resnet50-64": _partial(_vision, "resnet50", 64),
    "mobilenetv3-64": _partial(_vision, "mobilenetv3_large_100", 64),
    "convnext-tiny-64": _partial(_vision, "convnext_tiny", 64),
    "vit-base-1": _partial(_vision, "vit_base_patch16_224", 1),
    "bert-1x128": _partial(_bert, 1, 128),
    "bert-32x512": _partial(_bert, 32, 512),
    "llama-135m-decode": _partial(_decoding, _llama(*_135M, 30), (1, 128), 512),
    "llama-1b-decode": _partial(_decoding, _llama(*_1B, 16), (1, 128), 512),
    "llama-135m-train": _partial(_language_training, _llama(*_135M, 30), (8, 1024), False),
    "llama-135m-decode/3-layers": _partial(_decoding, _llama(*_135M, 3), (1, 128), 512),
    "gpt2-train": _partial(_language_training, _gpt2, (4, 1024), True),
    "bert-finetune": _bert_training,
    "qwen3-train-4k": _partial(_language_training, _qwen(4), (1, 4096), False),
    "qwen3-lora": _partial(_language_training, _lora, (4, 1024), True),
    "resnet50-train": _partial(_vision_training, "resnet50", 48),
    "vit-small-train": _partial(_vision_training, "vit_small_patch16_224", 64),
    "convnext-train": _partial(_vision_training, "convnext_atto", 64),
    "mobilenetv2-train": _partial(_vision_training, "mobilenetv2_100", 48),
    "qwen3-prefill-8k": _prefill,
    "qwen3-decode-32": _partial(_decoding, _qwen(6), (32, 1536), 2048),
    "whisper-encoder": _whisper,
    "swin-tiny-64": _partial(_vision, "swin_tiny_patch4_window7_224", 64),
    "sd-unet": _unet,
    "qwen3-experts": _experts,
    "t5-encoder": _t5,
    "efficientnet-fp32": _partial(_vision, "efficientnet_b0", 32, dtype=torch.float32),
}


def case_of(name: str, device: torch.device) -> Case:
    torch.manual_seed(0)
    with device:
        case = CASES[name](device.type == "cpu")
    if case.dtype:
        case.to(case.dtype)
    return case


def exact_results(name: str, device: torch.device) -> list[Tensor]:
    """In float32, from the same weights and inputs."""
    (case := case_of(name, device)).widen()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return case.results(case.forward)
