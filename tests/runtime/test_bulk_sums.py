"""`cp.reduce.async.bulk`, by which blocks add to one array."""

import numpy as np
import pytest

_ADDING = """.version 8.0
.target sm_90
.address_size 64
.entry k(.param .u64 terms, .param .u64 totals) {
    .shared .align 16 .b8 area[592];
    .reg .b32 %thread, %block, %at, %own, %term; .reg .b64 %far; .reg .pred %first;
    mov.u32 %thread, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %at, area;
    mad.lo.u32 %own, %block, 148, %thread;
    ld.param.u64 %far, [terms]; mad.wide.u32 %far, %own, 4, %far; ld.global.b32 %term, [%far];
    mad.lo.u32 %own, %thread, 4, %at; st.shared.b32 [%own], %term;
    fence.proxy.async.shared::cta; bar.sync 0;
    setp.eq.u32 %first, %thread, 0; ld.param.u64 %far, [totals];
    @%first cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%far+16], [%at], 592;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
}"""


def test_blocks_add_to_one_stretch_and_leave_its_neighbours(device):
    if device.arch < 90:
        pytest.skip("needs Hopper")
    terms = np.random.default_rng(0).integers(-99, 99, (5, 148)).astype("f4")
    start = np.arange(160, dtype="f4")
    totals = device.to_device(start)
    device.load(_ADDING).kernel("k")(device.to_device(terms), totals, grid=5, block=148)
    np.testing.assert_array_equal(totals.numpy(), start + np.pad(terms.sum(0), (4, 8)))
