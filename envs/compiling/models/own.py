"""Makes a task of a researcher's own model."""

import os
from pathlib import Path
from typing import Any

import torch

from ....nn_ptx.backend.graphs import graphs_of
from ....nn_ptx.backend.problems import Problem
from ...tasks.loading import run_file
from ...tasks.types import TaskError
from .library import ModelTask


def own_task(task: Any) -> ModelTask:
    """A module in training mode gives a training step. So does an input that needs a gradient."""
    if isinstance(task, str | os.PathLike):
        problem = Problem(run_file(Path(task)), torch.device("cpu"))
        name, function, inputs, trains = problem.name, problem.model, problem.inputs, False
    elif isinstance(task, tuple) and len(task) == 2 and callable(task[0]):
        function, inputs = task
        name = getattr(function, "__name__", type(function).__name__)
        trains = getattr(function, "training", True)
    else:
        raise TaskError("a task is a name, the path of a problem, or a module with its inputs")
    with torch.set_grad_enabled(trains):
        try:
            graphs = graphs_of(function, inputs if isinstance(inputs, list | tuple) else [inputs])
        except ValueError as error:
            raise TaskError(f"{name}: {error}") from None
    if not graphs:
        raise TaskError(f"{name} computes nothing that the compiler could plan")
    return ModelTask(name, name, "own").with_graphs(graphs)
