"""What an agent sees of its episodes."""

import numpy as np
from gymnasium import spaces

from ..grammar import mask
from ..grammar.code import FLAGS, GUARD, NEGATED, OPCODE, RESULT, ROWS, SOURCES
from ..grammar.mask import DIGITS, ENDED, KINDS, LENGTH, MAX_LENGTH, REGISTERS_SET, SLOT
from ..grammar.vocabulary import REGISTERS
from .batch import SynthesisBatch
from .probes import LANES
from .task import MAX_OUTPUTS

REGISTER_FEATURES, PROGRAM_FEATURES, CURSOR_FEATURES = 5, 11, 9
_CURSOR = [
    LENGTH,
    SLOT,
    DIGITS,
    REGISTERS_SET,
    mask.PREDICATES_SET,
    mask.GUARDING,
    mask.NEGATING,
    ENDED,
]


def observation_space() -> spaces.Dict:
    def words(count: int) -> spaces.Box:
        return spaces.Box(-(2**31), 2**31 - 1, (count,), np.int32)

    return spaces.Dict(
        values=words(ROWS * LANES),
        targets=words(MAX_OUTPUTS * LANES),
        registers=spaces.Box(0, 1, (REGISTERS * REGISTER_FEATURES,), np.float32),
        program=words(MAX_LENGTH * PROGRAM_FEATURES),
        cursor=spaces.Box(-1, REGISTERS, (CURSOR_FEATURES,), np.float32),
    )


def observe(batch: SynthesisBatch) -> dict[str, np.ndarray]:
    """`SynthesisEnv` describes the parts. Each has a row for every episode."""
    is_set = np.arange(REGISTERS) < batch.cursors[:, REGISTERS_SET, None]
    predicates = np.arange(ROWS - REGISTERS) < batch.cursors[:, mask.PREDICATES_SET, None]
    targets = np.zeros((batch.count, MAX_OUTPUTS, LANES), np.uint32)
    targets[:, : batch.targets.shape[1]] = batch.targets
    best = np.take_along_axis(batch.relations, batch.relations[..., :1].argmax(1)[:, None], 1)[:, 0]
    kinds = (batch.cursors[:, KINDS:] + 1) / 4 * is_set
    parts = {
        "values": (batch.values * np.hstack([is_set, predicates])[..., None]).view(np.int32),
        "targets": targets.view(np.int32),
        "registers": np.dstack([kinds, batch.used[:, :REGISTERS], best]).astype(np.float32),
        "program": _program_features(batch),
        "cursor": np.column_stack([batch.cursors[:, _CURSOR], batch.closeness]).astype(np.float32),
    }
    return {name: part.reshape(batch.count, -1) for name, part in parts.items()}


def _program_features(batch: SynthesisBatch) -> np.ndarray:
    codes = batch.codes[:, :MAX_LENGTH]
    started = (
        np.arange(codes.shape[1])
        < (batch.cursors[:, LENGTH] + (batch.cursors[:, SLOT] >= 0))[:, None]
    )
    immediate = codes[..., FLAGS, None] >> np.arange(3, dtype=np.uint32) & 1
    features = np.zeros((batch.count, MAX_LENGTH, PROGRAM_FEATURES), np.uint32)
    features[:, : codes.shape[1]] = np.dstack(
        [
            (codes[..., OPCODE] + 1) * started,
            codes[..., GUARD],
            codes[..., RESULT],
            codes[..., FLAGS] // NEGATED,
            (codes[..., SOURCES : SOURCES + 3] + 1) * (1 - immediate),
            codes[..., SOURCES : SOURCES + 3] * immediate,
            codes[..., SOURCES + 3],
        ]
    )
    return features.view(np.int32)
