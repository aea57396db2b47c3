"""The models that `CompileModel-v0` trains on, by family. None is of a benchmark's family.

Equal layers repeat their decisions, so a deep model gets only a few. Each task draws its own sizes,
type and layout. `python -m ptxgym.benchmarks.cases.families` traces them all on a GPU.
"""

import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...compiler.graph.graph import Graph
from ...envs.compiling.models.library import SHIPPED_GRAPHS, ModelTask, save_tasks
from ...nn_ptx.backend.graphs import graphs_of
from .models import CASES, Case, ImageTraining, Training, imported

_FEW = {"depth": 3}
_SHORTENED = {"num_classes": 1000}  # timm fixes their depths, so they lose blocks afterwards.
# timm's name, and the settings that make it shallow.
_IMAGES: dict[str, tuple[str, dict[str, Any]]] = {
    "vgg": ("vgg11_bn", {}),
    "regnet": ("regnety_002", {}),
    "darknet": ("cs3darknet_s", {}),
    "vovnet": ("ese_vovnet19b_dw", {}),
    "lcnet": ("lcnet_100", {}),
    "mnasnet": ("mnasnet_small", {}),
    "dla": ("dla34", {}),
    "selecsls": ("selecsls42b", {}),
    "hgnet": ("hgnetv2_b0", {}),
    "fasternet": ("fasternet_t1", {"depths": (1, 1, 2, 1)}),
    "starnet": ("starnet_s1", {"depths": [1, 1, 2, 1]}),
    "inception-next": ("inception_next_atto", {"depths": (1, 1, 2, 1)}),
    "poolformer": ("poolformer_s12", _SHORTENED),
    "caformer": ("caformer_s18", _SHORTENED),
    "focalnet": ("focalnet_tiny_srf", _SHORTENED),
    "pvt": ("pvt_v2_b1", {"depths": (1, 1, 2, 1)}),
    "twins": ("twins_svt_small", {"depths": [2, 2, 2, 2]}),
    "davit": ("davit_tiny", {"depths": (1, 1, 1, 1)}),
    "edgenext": ("edgenext_small", {"depths": (1, 2, 2, 2)}),
    "efficientformer": ("efficientformer_l1", {"depths": (1, 1, 2, 2)}),
    "mambaout": ("mambaout_femto", {"depths": (1, 1, 2, 1)}),
    "pit": ("pit_s_224", {"depth": [1, 2, 1]}),
    "convmixer": ("convmixer_768_32", _SHORTENED),
    "beit": ("beit_base_patch16_224", _FEW),
    "cait": ("cait_s24_224", {"depth": 2}),
    "xcit": ("xcit_small_12_p16_224", {"depth": 2}),
    "eva": ("eva02_small_patch14_224", _FEW),
    "mixer": ("mixer_b16_224", _SHORTENED),
    "gmlp": ("gmlp_s16_224", _SHORTENED),
    "resmlp": ("resmlp_12_224", _SHORTENED),
}
_DECODERS = {
    "opt": "OPTForCausalLM",
    "gpt-neox": "GPTNeoXForCausalLM",
    "gpt-j": "GPTJForCausalLM",
    "bloom": "BloomForCausalLM",
    "phi": "PhiForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "olmo2": "Olmo2ForCausalLM",
    "starcoder2": "Starcoder2ForCausalLM",
    "cohere": "CohereForCausalLM",
    "stablelm": "StableLmForCausalLM",
}
_ENCODERS = {
    "albert": "AlbertForMaskedLM",
    "mpnet": "MPNetForMaskedLM",
    "deberta": "DebertaV2ForMaskedLM",
    "convbert": "ConvBertForMaskedLM",
    "roformer": "RoFormerForMaskedLM",
}
# These repeat one block, as the text models do. Their graphs are small, so they get more tasks.
_STACKS = ("pit", "convmixer", "beit", "cait", "xcit", "eva", "mixer", "gmlp", "resmlp")
_WRITTEN_OUT = ("gemma2", "stablelm")  # Their attention is a formula, and not one operator.
_VALIDATION = ("selecsls", "starnet", "twins", "resmlp", "phi", "olmo2", "mpnet")
_TEST = {
    "gpt2": ["gpt2-train"],
    "bert": ["bert-finetune"],
    "qwen3": [
        *("qwen3-train-4k", "qwen3-lora", "qwen3-prefill-8k"),
        *("qwen3-decode-32", "qwen3-experts"),
    ],
    "resnet": ["resnet50-train"],
    "vit": ["vit-small-train"],
    "convnext": ["convnext-train"],
    "mobilenet": ["mobilenetv2-train"],
    "whisper": ["whisper-encoder"],
    "swin": ["swin-tiny-64"],
    "unet": ["sd-unet"],
    "t5": ["t5-encoder"],
    "efficientnet": ["efficientnet-fp32"],
}
_HALVES = (torch.bfloat16, torch.bfloat16, torch.float16)


def _image_case(family: str, trains: bool, rng: random.Random) -> Case:
    name, shallow = _IMAGES[family]
    model = imported("timm").create_model(name, **shallow)
    for part in list(model.modules()) if shallow is _SHORTENED else ():
        del getattr(part, "blocks", [])[2:]
    layout = torch.channels_last if rng.random() < 0.65 else torch.contiguous_format
    batch = rng.choice([16, 32, 40, 56, 96, 128] if trains else [1, 4, 8, 16, 32, 48, 96, 128])
    images = torch.empty((batch, *model.default_cfg["input_size"]), memory_format=layout)
    model = model.to(memory_format=layout)
    if trains:
        return ImageTraining(model, images, rng.random() < 0.85, labels=torch.zeros(batch).long())
    return Case(model.eval(), images, dtype=rng.choice([*_HALVES, torch.float32]))


def _text_case(family: str, trains: bool, rng: random.Random) -> Case:
    make = getattr(imported("transformers"), (_DECODERS | _ENCODERS)[family])
    width = rng.choice([512, 768, 1024] if family in _ENCODERS else [768, 1024, 1536, 2048, 3072])
    head = 64 if family in _ENCODERS else rng.choice([64, 128])
    sizes = {"hidden_size": width, "num_attention_heads": width // head, "num_hidden_layers": 3}
    sizes |= {"vocab_size": rng.choice([30_528, 32_768, 49_152]), "pad_token_id": 0}
    inner = width * rng.choice([3, 4])
    further = {"intermediate_size": inner, "ffn_dim": inner, "head_dim": head, "rotary_dim": 32}
    further |= {"num_key_value_heads": width // head // 2, "word_embed_proj_dim": width}
    further |= {"embedding_size": width}
    defaults = make.config_class()
    sizes |= {name: size for name, size in further.items() if name in vars(defaults)}
    sizes |= {"attn_implementation": "eager"} if family in _WRITTEN_OUT else {}
    model = make(make.config_class(**sizes))
    model.loss_type = "ForCausalLM" if family in _DECODERS else "ForMaskedLM"
    length = rng.choice([96, 192, 384, 512] if family in _ENCODERS else [256, 640, 1024, 2048])
    count = rng.choice([2048, 4096, 6144, 8192] if trains else [32, 512, 2048, 6144, 12_288])
    tokens = torch.zeros(max(count // length, 1), min(length, count), dtype=torch.long)
    others = {"use_cache": False} if family in _DECODERS else {"attention_mask": tokens + 1}
    if trains:
        return Training(model, tokens, rng.random() < 0.7, labels=tokens, **others)
    return Case(model.eval(), tokens, dtype=rng.choice(_HALVES), **others)


def cases() -> Iterator[tuple[ModelTask, Callable[[], Case]]]:
    """Each task, with its maker."""
    for family in (*_IMAGES, *_DECODERS, *_ENCODERS):
        split = "validation" if family in _VALIDATION else "train"
        make = _image_case if family in _IMAGES else _text_case
        for number in range(2 if family in _IMAGES and family not in _STACKS else 4):
            trains = bool(number % 2)
            name = f"{family}-{'train' if trains else 'infer'}-{number // 2}"
            task = ModelTask(name, family, split)
            yield task, functools.partial(make, family, trains, random.Random(name))
    for family, names in _TEST.items():
        for name in names:
            yield ModelTask(name, family, "test"), functools.partial(CASES[name], False)


def traced(case: Case) -> list[Graph]:
    if case.dtype:
        case.to(case.dtype)
    case.start()
    with case.mode():
        return graphs_of(case.forward)


def main() -> None:
    tasks = []
    for task, make in cases():
        print(task.name, file=sys.stderr)
        with torch.device("cuda"):
            tasks.append(task.with_graphs(traced(make())))
    save_tasks(SHIPPED_GRAPHS, tasks)


if __name__ == "__main__":
    main()
