"""What a card and its driver can take."""

import re

from ..grammar.ptx import PtxError

LEAST_ARCH = 75  # that all our kernels run on
_DIRECTIVE = r"(?m)^([ \t]*\.{}\s+){}"


def newest_ptx(driver: int) -> tuple[int, int]:
    """For a CUDA version such as 12040. CUDA 11.x knows PTX 7.x, and so on; 12.6 brought none."""
    major, minor = driver // 1000, driver % 1000 // 10
    return major - 4, minor - (major == 12 and minor >= 6)


def fitted(ptx: str, arch: int, driver: int) -> str:
    """With no newer `.version` than the driver knows. nvcc writes its own, needed or not."""
    target = re.search(_DIRECTIVE.format("target", r"sm_(\d+)"), ptx)
    if target and int(target[2]) > arch:
        raise PtxError(f"this kernel needs sm_{target[2]} or later, and the card is sm_{arch}")

    def capped(found: re.Match[str]) -> str:
        return "{}{}.{}".format(found[1], *min((int(found[2]), int(found[3])), newest_ptx(driver)))

    return re.sub(_DIRECTIVE.format("version", r"(\d+)\.(\d+)"), capped, ptx, count=1)
