import numpy as np
import pytest

from ptxgym.runtime import LaunchError, PtxError, TimeLimitError
from ptxgym.runtime.isolated import Guarded, Isolated
from support.kernels import module


def test_a_hang_a_fault_or_a_crash_costs_one_worker(device):
    worker = Isolated(device.location, time_limit=3)

    def launch(body):
        worker.load(module(body), "k")
        return worker.launch([Guarded(np.zeros(4, np.uint32), 1)], 1, 2).arrays[0].tolist()

    with pytest.raises(PtxError, match="wobble"):
        launch("wobble;")
    assert launch("st.global.u32 [%mine], 7;") == [0, 7, 7, 0]
    assert worker.workers_started == 1
    with pytest.raises(TimeLimitError):
        launch("L: st.volatile.global.u32 [%mine], 7; bra L;")
    with pytest.raises(LaunchError):
        launch("mov.u64 %rd0, 8; st.global.u32 [%rd0], 7;")
    worker.load(module(""), "k")
    child = worker.start().process
    child.kill()
    child.wait()
    assert launch("st.global.u32 [%mine], 8;") == [0, 8, 8, 0]
    assert worker.workers_started == 3 + device.is_gpu  # The CPU device survives a fault.
    worker.close()
