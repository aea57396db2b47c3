"""Whole training steps: the optimiser, the wrappers that people use, memory, and the loss."""

import copy
import functools

import pytest
import torch
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

from ptxgym.nn_ptx.backend import accuracy
from ptxgym.nn_ptx.backend.explaining import recording
from support.layers import Calls

strictly = functools.partial(torch.compile, backend="ptxgym", options={"strict": True})


def block():
    return nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 20), nn.GELU(), nn.Linear(20, 12))


def gradients(model):
    return [x.grad for x in model.parameters()]


@pytest.mark.parametrize("foreach", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_changing_learning_rate_compiles_nothing_after_the_second_step(place, foreach):
    start = [randn(37, 5, device=place), randn(7, device=place)]
    slopes = [[torch.randn_like(x) for x in start] for _ in range(5)]

    def trained(way):
        weights = [nn.Parameter(x.clone()) for x in start]
        optimiser = torch.optim.AdamW(weights, 0.1, weight_decay=0.3, foreach=foreach)

        @way
        def step():
            nn.utils.clip_grad_norm_(weights, 1.0, foreach=foreach)
            optimiser.step()

        for number, own in enumerate(slopes):
            for weight, slope in zip(weights, own, strict=True):
                weight.grad = slope.clone()
            optimiser.param_groups[0]["lr"] = 0.1 / (number + 1)
            with recording() as ran:
                step()
            programs.append([program for program, _ in ran])
        return weights

    programs = []
    ours = trained(strictly)
    assert programs[1] and all(
        a is b for x in programs[2:] for a, b in zip(x, programs[1], strict=True)
    )
    assert {kernel.device for program in programs[1] for kernel in program.kernels} == {place}
    torch.testing.assert_close(ours, trained(lambda step: step))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ptxgym.nn_ptx.backend.FallbackWarning")  # for the generator
@pytest.mark.parametrize("share", [0, 0.3])
def test_a_checkpoint_saves_only_its_input_and_draws_the_same_mask_again(place, share):
    layers, x = block().to(place), randn(33, 12, device=place, requires_grad=True)

    def dropped(x):
        return nn.functional.dropout(layers(x), share) * x

    def step(x):
        return checkpoint(dropped, x, use_reentrant=False)

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = torch.compile(step, backend="ptxgym", fullgraph=True)(x)
    assert not any(y.shape[-1:] == (20,) and y.shape[0] == 33 for y in saved)
    wanted = layers(x) * result.ne(0) / (1 - share) * x
    found, wanted = (
        torch.autograd.grad(y.sum(), [x, *layers.parameters()]) for y in (result, wanted)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.long
def test_distributed_data_parallel_over_several_buckets(mesh):
    layers = nn.Sequential(nn.Linear(520, 520), nn.GELU(), nn.Linear(520, 520))
    model, x = Calls(layers), randn(1, 520)  # Dynamo would skip a frame of PyTorch's own.
    eager = copy.deepcopy(model)
    ours = strictly(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
    with recording() as ran:
        for way in (ours, ours, eager, eager):
            way(x).square().sum().backward()
    assert len({id(program) for program, _ in ran if program.is_backward}) > 1
    accuracy.check(gradients(model), gradients(eager), None, 1e-4)


@pytest.mark.long
def test_fully_sharded_data_parallel(mesh):
    from torch.distributed.fsdp import fully_shard

    model, x = nn.Sequential(block(), block()), randn(9, 12)
    eager = copy.deepcopy(model)
    for number, layer in enumerate(model):
        model[number] = fully_shard(strictly(layer), mesh=mesh)
    fully_shard(model, mesh=mesh)
    with recording() as ran:
        for way in (model, eager):
            optimiser = torch.optim.SGD(way.parameters(), 0.01)
            for _ in range(3):
                way(x).square().sum().backward()
                optimiser.step()
                optimiser.zero_grad()
    assert any(program.is_backward for program, _ in ran)
    found = [weight.full_tensor() for weight in model.parameters()]
    torch.testing.assert_close(found, list(eager.parameters()))


@pytest.mark.parametrize("retains", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_backward_pass_works_in_the_saved_tensors_that_it_is_done_with(
    place, monkeypatch, retains
):
    monkeypatch.setattr("ptxgym.compiler.executable.memory._LEAST_GUEST_BYTES", 0)
    monkeypatch.setattr("ptxgym.compiler.executable.runner._LEAST_CUT_BYTES", 0)
    monkeypatch.setattr("ptxgym.nn_ptx.backend.saved_layouts._SMALL_BYTES", 0)
    model, x = nn.Sequential(block(), block(), block()).to(place), randn(70, 12, device=place)

    def steps(way):
        for _ in range(3):
            loss = way(x).square().mean()
            for _ in range(1 + retains):
                found = torch.autograd.grad(loss, [*model.parameters()], retain_graph=retains)
        return found

    with recording() as ran:
        torch.testing.assert_close(steps(strictly(model)), steps(model))
    assert any(x and x.host is not None for x in ran[-1][0].executable.arrays) != retains


def test_several_dropouts_take_one_draw_and_differ(agrees, place):
    def masks(x):
        return torch.stack([nn.functional.dropout(x, 0.5) for _ in range(3)])

    agrees(masks, x := torch.ones(500, device=place))
    results = []
    with recording() as ran:
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            results.append(strictly(masks)(x))
    assert str(ran[0][0].executable).count("call seed") == 1
    assert results[0].equal(results[1])
    assert len(torch.cat(results).unique(dim=0)) == 6


def test_a_backward_pass_notices_a_saved_tensor_that_lies_otherwise(place):
    x, ours = randn(6, 6, device=place, requires_grad=True), strictly(lambda x: x.sin())
    for unpack in (
        torch.clone,
        lambda y: y.T.contiguous().T,
        lambda y: (-y)._neg_view(),
        torch.clone,
    ):
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
            y = ours(x)
        torch.testing.assert_close(torch.autograd.grad(y, x, torch.ones_like(y))[0], x.cos())


def gpt2(transformers):
    """It learns that each token exceeds the one before by 1 to 4."""
    config = transformers.GPT2Config(vocab_size=211, n_embd=256, n_head=4, n_layer=3)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(1, 5, (300, 16, 128)).cumsum(2) % 211
    return model, [{"input_ids": x, "labels": x, "use_cache": False} for x in tokens]


def resnet18(transformers):
    """It learns to tell ten patterns apart under much noise."""
    widths = {"hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2]}
    config = transformers.ResNetConfig(layer_type="basic", num_labels=10, **widths)
    model = transformers.ResNetForImageClassification(config)
    patterns = randn(10, 3, 8, 8, generator=torch.Generator(randn(()).device).manual_seed(0))
    patterns = nn.functional.interpolate(patterns, scale_factor=8) * 0.1
    labels = torch.randint(10, (300, 64))
    return model, [
        {"pixel_values": patterns[x] + randn(64, 3, 64, 64), "labels": x} for x in labels
    ]


@pytest.mark.long
@pytest.mark.parametrize("task", [gpt2, resnet18])
def test_the_loss_follows_eagers_for_300_steps(place, task):
    """Over each hundred, ours is no further from the mean of eager's seeds than they are apart."""
    if place == "cpu":
        pytest.skip("it takes too long on the CPU device")
    transformers = pytest.importorskip("transformers")

    def losses(seed, way):
        torch.manual_seed(seed)
        with torch.device(place):
            model, batches = task(transformers)
        optimiser, forward = torch.optim.AdamW(model.parameters(), 5e-4), way(model.train())
        each = []
        for batch in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward(**batch).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            each.append(loss.detach())
        return torch.stack(each).view(3, 100).mean(1)

    eager = torch.stack([losses(seed, lambda model: model) for seed in range(5)])
    ours = losses(0, functools.partial(strictly, fullgraph=True))
    spread = eager.amax(0) - eager.amin(0)
    assert ((ours - eager.mean(0)).abs() <= spread).all(), (ours, eager)
    assert (spread < 0.25 * (eager[:, 0] - eager[:, 2]).mean())[1:].all(), eager  # So it can fail.


@pytest.mark.long
def test_small_saved_tensors_cross_to_the_backward_pass_as_one(place):
    layers = (x for _ in range(4) for x in (nn.Linear(12, 12), nn.LayerNorm(12)))
    model, x = nn.Sequential(*layers).to(place), randn(20, 12, device=place)

    def net(x):
        """A channels-last global pool has such a view too."""
        return model(x).mul(2).as_strided((10, 12), (24, 1), 12)

    with recording() as ran:
        found = torch.autograd.grad(strictly(net)(x).sin().sum(), [*model.parameters()])
    wanted = torch.autograd.grad(net(x).sin().sum(), [*model.parameters()])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    forward = ran[0][0].executable
    assert len({view.array for view in forward.outputs if view.array >= forward.num_inputs}) == 2


@pytest.mark.long
def test_a_saved_tensor_that_is_read_by_its_storage_keeps_its_own(place):
    def net(x, weights):
        for weight in weights:
            x = (x @ weight).as_strided((12, 12), (1, 11), 3).sin()
        return x

    x, weights = randn(12, 12, device=place), [randn(12, 12, device=place) / 4 for _ in range(10)]
    weights = [weight.requires_grad_() for weight in weights]
    found, wanted = (
        torch.autograd.grad(f(x, weights).sum(), weights) for f in (strictly(net), net)
    )
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)
