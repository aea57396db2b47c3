"""Adds its gradients to the results of a function, so that one check holds both."""

import torch


def with_gradients(function):
    """The gradients are those of the first result, by each input that requires one."""

    def both(*inputs):
        results = function(*inputs)
        first = results[0] if isinstance(results, tuple | list) else results
        wanted = [x for x in inputs if getattr(x, "requires_grad", False)]
        weights = (torch.arange(first.numel()) % 5 - 1.5).to(first).view(first.shape)
        return results, torch.autograd.grad(first, wanted, weights, materialize_grads=True)

    return both
