"""The manual's recipes for other libraries, each against the same run without the compiler."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

from ptxgym.nn_ptx.backend.explaining import recording

PAGE = (Path(__file__).parents[3] / "docs" / "pytorch.md").read_text("utf-8")
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("error:ptxgym")]


def check(title, names_of, outcome):
    """Returns the programs that ran."""
    (recipe,) = re.findall(rf"(?s)```py\n(# {title}.*?)```", PAGE)
    outcomes = []
    for backend in ("eager", "ptxgym"):
        torch.manual_seed(0)
        torch.compiler.reset()
        with recording() as ran:
            exec(recipe.replace("ptxgym", backend), names := {"torch": torch, **names_of()})
        outcomes.append(outcome(names))
    torch.testing.assert_close(*outcomes, atol=2e-3, rtol=2e-3)
    assert any(program.kernels for program, _ in ran)
    return [program for program, _ in ran]


def llama(transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def test_trainer(place, tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    settings = {"output_dir": tmp_path, "use_cpu": place == "cpu", "max_steps": 3, "optim": "sgd"}
    settings |= {"learning_rate": 0.5, "per_device_train_batch_size": 2, "save_strategy": "no"}

    def names():
        dataset = [{"input_ids": x, "labels": x} for x in torch.randint(50, (6, 7))]
        classes = {x: getattr(transformers, x) for x in ("Trainer", "TrainingArguments")}
        return {"model": llama(transformers), "settings": settings, "dataset": dataset, **classes}

    programs = check("Hugging Face's Trainer", names, lambda x: x["model"].state_dict())
    assert any(program.is_backward for program in programs)


def test_generate(place):
    transformers = pytest.importorskip("transformers")

    def names():
        model = llama(transformers).to(place).eval()
        return {"model": model, "prompt": torch.randint(3, 50, (1, 33), device=place)}

    programs = check("generate", names, lambda x: x["result"])
    assert len(programs) == 8 and len(set(map(id, programs))) <= 3


def test_diffusers(place):
    diffusers = pytest.importorskip("diffusers")

    def names():
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        sizes = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 2}
        unet = diffusers.UNet2DModel(8, **blocks, **sizes)
        pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to(place)
        return {"pipeline": pipeline, "settings": {"num_inference_steps": 2, "output_type": "np"}}

    check("diffusers", names, lambda x: x["result"])


def test_lightning(place):
    lightning = pytest.importorskip("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))

        def training_step(self, batch):
            return (self.layers(batch) - batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    def names():
        settings = {"max_epochs": 2, "logger": False, "enable_checkpointing": False}
        settings |= {"accelerator": place.partition(":")[0], "devices": 1}
        loader = torch.utils.data.DataLoader(torch.randn(7, 4), 4)
        return {
            "lightning": lightning,
            "model": Regression(),
            "settings": settings,
            "loader": loader,
        }

    programs = check("Lightning", names, lambda x: x["model"].state_dict())
    assert any(program.is_backward for program in programs)
