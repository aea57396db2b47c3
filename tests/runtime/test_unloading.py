"""A kernel's module is unloaded once nothing can launch it. The driver here is a stand-in."""

import gc
import itertools
from unittest import mock

import pytest

from ptxgym.runtime import prepared

SHAPE = prepared.Shape(1, 32)


@pytest.fixture
def modules():
    """Those that the driver holds."""
    return {}


@pytest.fixture
def card(monkeypatch, modules):
    api, numbers = mock.MagicMock(), itertools.count(1)

    def load(code):
        modules[number := next(numbers)] = code.decode()
        return 0, number

    for name in "Init DeviceGet DevicePrimaryCtxRetain DriverGetVersion DeviceGetAttribute".split():
        getattr(api, f"cu{name}").return_value = 0, 1
    for name in "CtxPushCurrent ModuleGetFunction FuncSetAttribute".split():
        getattr(api, f"cu{name}").return_value = 0, 1
    for name in "Create AddKernelNode Instantiate".split():
        getattr(api, f"cuGraph{name}").return_value = 0, 1
    api.cuModuleLoadData, api.cuModuleUnload = load, modules.pop
    monkeypatch.setattr(prepared, "import_bindings", lambda: api)
    monkeypatch.setattr(prepared.Card, "machine_code", lambda _, ptx: ptx.encode())
    return prepared.Card(0)


def test_a_module_stays_while_a_launch_or_a_graph_holds_it(card, modules):
    def held():
        gc.collect()
        card.unload_unused()
        return sorted(modules.values())

    launches = [card.prepare(ptx, "kernel", SHAPE, 1) for ptx in "aabc"]
    graph = card.graph([("b", "kernel", SHAPE)], [[0]])
    assert held() == ["a", "b", "c"]
    del launches[1:]
    assert held() == ["a", "b"]
    del graph
    assert held() == ["a"]
    launches.clear()
    assert held() == []
