"""Programs whose sizes change, compiled for an H100 in one bucket after another.

`python -m support.buckets` prints how many of their kernels each new bucket reuses.
"""

import itertools
from collections import Counter

import torch
from torch import nn
from torch.nn import functional

from . import h100


def _bert():
    import transformers

    sizes = {"hidden_size": 384, "num_hidden_layers": 1, "intermediate_size": 1536}
    model = transformers.BertModel(transformers.BertConfig(**sizes, vocab_size=99)).half().eval()

    def inputs(length):
        return [_varying(torch.zeros(32, length, dtype=torch.int64), 1)]

    return lambda x: model(x, attention_mask=(x > 4).long())[0], inputs, False


def _llama():
    import transformers

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 1000}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().eval()

    def inputs(length):
        cache = transformers.DynamicCache()
        cache.update(*torch.zeros(2, 1, 3, 4 * length, 64, dtype=torch.bfloat16), 0)
        for x in (cache.layers[0].keys, cache.layers[0].values):
            _varying(x, 2)
        return [torch.zeros(1, 1, dtype=torch.int64), cache]

    return lambda x, cache: model(x, past_key_values=cache).logits, inputs, False


def _graphs():
    message, update = nn.Linear(128, 64), nn.Linear(64, 64)

    def loss(x, sources, targets):
        sent = message(torch.cat([x[sources], x[targets]], 1)).relu()
        summed = torch.zeros_like(x).index_add(0, targets, sent)
        return functional.layer_norm(update(summed), (64,)).square().mean()

    def inputs(size):
        ends = (torch.zeros(256 * size, dtype=torch.int64) for _ in range(2))
        return [_varying(x, 0) for x in (torch.zeros(16 * size, 64), *ends)]

    return loss, inputs, True


def _images():
    layers, widths = [], (3, 32, 32, 64, 64, 128)
    for number, (before, width) in enumerate(itertools.pairwise(widths)):
        layers += [nn.Conv2d(before, width, 3, 2 - number % 2, 1), nn.BatchNorm2d(width), nn.SiLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 100))
    model = model.half().to(memory_format=torch.channels_last).eval()

    def inputs(size):
        x = torch.zeros(1, 2 * size, 2 * size + 2, 3, dtype=torch.half)
        return [_varying(x.permute(0, 3, 1, 2), 2, 3)]

    return model, inputs, False


def _varying(x, *dims):
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(x, dim)
    return x


MODELS = {"bert": _bert, "llama": _llama, "graphs": _graphs, "images": _images}
SIZES = 90, 120, 180, 250, 370, 500  # Each lies in the bucket after the one before.


def kernels_by_bucket(name, sizes=SIZES, **options):
    function, inputs, trains = MODELS[name]()
    return h100.kernels_of_calls(function, map(inputs, sizes), trains, None, **options)


def _by_schedule(kernels):
    """The PTX of each launch, by what it computes, its schedule, and which of its kind it is."""
    counts, texts = Counter(), {}
    for kernel in kernels:
        counts[key := (kernel.name, kernel.schedule, kernel.shared, kernel.overlaps)] += 1
        texts[key, counts[key]] = kernel.ptx
    return texts


def reuse(buckets):
    """Counts the launches of all buckets but the first. A reused one has an earlier one's PTX."""
    counts, assembled = Counter(), set()
    for before, after in itertools.pairwise(map(_by_schedule, buckets)):
        assembled.update(before.values())
        for key, ptx in after.items():
            counts["launches"] += 1
            counts["reused"] += ptx in assembled
            counts["unchanged"] += key in before
            counts["unchanged and reused"] += key in before and ptx in assembled
    return counts


if __name__ == "__main__":
    for model in MODELS:
        print(model, dict(reuse(kernels_by_bucket(model, agent="rule"))))
