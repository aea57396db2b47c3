"""The settings with which each template is filled in."""

from typing import Any


def _table(names: str, *rows: tuple[Any, ...], **fixed: Any) -> list[dict[str, Any]]:
    return [fixed | dict(zip(names.split(), row, strict=True)) for row in rows]


_FEW = [
    *_table("mapping block items", ("flat", 256, 1), ("chunks", 128, 8), real="float"),
    *_table("mapping across down", ("tile", 16, 16), ("tile", 1, 128), real="float"),
    *_table("mapping grid block", ("loop", 132, 256), real="float"),
]
VARIANTS = {
    "pointwise-few": _FEW,
    "pointwise": [
        *_FEW,
        *_table(
            "mapping block items",
            ("flat", 32, 1),
            ("flat", 1024, 1),
            ("flat", 128, 4),
            real="float",
        ),
        *_table("mapping block items", ("flat", 256, 1), real="double"),
        *_table("mapping across down", ("tile", 4, 16), real="float"),
        *_table("mapping grid block", ("loop", 32, 512), ("loop", 1056, 256), real="float"),
        *_table("mapping block", ("row", 64), ("thread", 64), real="float"),
    ],
    "vectors": _table("grid block", (0, 256), (264, 128)),
    "rows": [
        *_table(
            "team block how",
            *((1, 32, "shuffle"), (1, 256, "shuffle"), (32, 32, "shuffle"), (32, 256, "shuffle")),
            *(
                (256, 256, "shuffle"),
                (1024, 1024, "shuffle"),
                (32, 128, "tree"),
                (128, 128, "tree"),
            ),
            *((1024, 1024, "tree"), (512, 512, "modulo"), (256, 256, "serial")),
            real="float",
            chunks=False,
        ),
        *_table(
            "team block how", (32, 128, "shuffle"), (256, 256, "tree"), real="float", chunks=True
        ),
        *_table("team block how", (128, 128, "shuffle"), real="double", chunks=False),
    ],
    "columns": _table(
        "across down splits",
        *((32, 1, 1), (256, 1, 1), (32, 8, 1), (32, 32, 1), (8, 32, 1), (1, 256, 1), (2, 32, 1)),
        *((128, 1, 4), (128, 1, 32), (256, 1, 256), (32, 8, 16), (4, 64, 8)),
    ),
    "total": _table(
        "grid block how",
        *((0, 64, "atomic"), (0, 256, "atomic"), (0, 1024, "launch"), (0, 128, "launch")),
        *((4, 1024, "launch"), (32, 256, "atomic"), (132, 128, "last"), (132, 1024, "launch")),
        *((528, 256, "last"), (1056, 256, "atomic"), (8192, 64, "last"), (0, 512, "last")),
    ),
    "transpose": _table(
        "tile down padding",
        *(
            (32, 8, 1),
            (32, 8, 0),
            (32, 32, 1),
            (32, 32, 0),
            (32, 1, 1),
            (16, 16, 1),
            (64, 4, 0),
            (8, 8, 0),
        ),
    ),
    "matmul": _table(
        "tile each depth padding stages swapped",
        *((8, 1, 8, 0, 1, 0), (16, 1, 16, 0, 1, 0), (32, 1, 32, 0, 1, 0), (32, 1, 32, 0, 1, 1)),
        *((32, 1, 32, 1, 1, 1), (32, 2, 16, 0, 2, 0), (64, 4, 16, 1, 1, 0), (64, 4, 8, 0, 2, 0)),
        (128, 8, 8, 1, 1, 0),
    ),
    "scan": _table(
        "team block how",
        *((1, 32, "shuffle"), (1, 256, "shuffle"), (32, 32, "shuffle"), (32, 256, "shuffle")),
        *((128, 128, "shuffle"), (256, 256, "shuffle"), (1024, 1024, "shuffle")),
        *((32, 32, "shared"), (128, 128, "shared"), (512, 512, "shared"), (1024, 1024, "shared")),
    ),
}
