"""What an agent sees of its episodes. `SynthesisEnv` describes the parts."""

from collections.abc import Iterable

import numpy as np
from gymnasium import spaces

from ...grammar import mask
from ...grammar.code import FLAGS, GUARD, NEGATED, OPCODE, RESULT, ROWS, SOURCES
from ...grammar.mask import KINDS, LENGTH, MAX_LENGTH, PREDICATES_SET, REGISTERS_SET, SLOT
from ...grammar.vocabulary import PREDICATES, REGISTERS
from ..tasks.task import MAX_OUTPUTS
from .batch import SynthesisBatch
from .probes import LANES

REGISTER_FEATURES, PROGRAM_FEATURES = 5, 11
_CURSOR = [LENGTH, SLOT, mask.DIGITS, REGISTERS_SET, PREDICATES_SET]
_CURSOR += [mask.GUARDING, mask.NEGATING, mask.ENDED]


def observation_space() -> spaces.Dict:
    def words(count: int) -> spaces.Box:
        return spaces.Box(-(2**31), 2**31 - 1, (count,), np.int32)

    return spaces.Dict(
        values=words(ROWS * LANES),
        targets=words(MAX_OUTPUTS * LANES),
        registers=spaces.Box(0, 1, (REGISTERS * REGISTER_FEATURES,), np.float32),
        program=words(MAX_LENGTH * PROGRAM_FEATURES),
        cursor=spaces.Box(-1, REGISTERS, (len(_CURSOR) + 1,), np.float32),
    )


def _holds_value(batch: SynthesisBatch, field: int, count: int) -> np.ndarray:
    return np.arange(count) < batch.cursors[:, field, None]


def _values(batch: SynthesisBatch) -> np.ndarray:
    parts = [
        _holds_value(batch, REGISTERS_SET, REGISTERS),
        _holds_value(batch, PREDICATES_SET, PREDICATES),
    ]
    return (batch.values * np.hstack(parts)[..., None]).view(np.int32)


def _targets(batch: SynthesisBatch) -> np.ndarray:
    missing = MAX_OUTPUTS - batch.targets.shape[1]
    return np.pad(batch.targets, ((0, 0), (0, missing), (0, 0))).view(np.int32)


def _registers(batch: SynthesisBatch) -> np.ndarray:
    features = np.empty((batch.count, REGISTERS, REGISTER_FEATURES), np.float32)
    kinds = batch.cursors[:, KINDS:] + 1
    features[..., 0] = kinds * _holds_value(batch, REGISTERS_SET, REGISTERS) / 4
    features[..., 1] = batch.used[:, :REGISTERS]
    features[..., 2:] = batch.relations.max(1)
    return features


def _program(batch: SynthesisBatch) -> np.ndarray:
    codes = batch.codes[:, :MAX_LENGTH]
    begun = batch.cursors[:, LENGTH] + (batch.cursors[:, SLOT] >= 0)
    features = np.zeros((batch.count, MAX_LENGTH, PROGRAM_FEATURES), np.uint32)
    part = features[:, : codes.shape[1]]
    part[..., 0] = (codes[..., OPCODE] + 1) * (np.arange(codes.shape[1]) < begun[:, None])
    part[..., 1], part[..., 2] = codes[..., GUARD], codes[..., RESULT]
    part[..., 3], part[..., 10] = codes[..., FLAGS] // NEGATED, codes[..., SOURCES + 3]
    for index in range(3):
        source, immediate = codes[..., SOURCES + index], codes[..., FLAGS] >> index & 1
        part[..., 4 + index] = (source + 1) * (1 - immediate)
        part[..., 7 + index] = source * immediate
    return features.view(np.int32)


def _cursor(batch: SynthesisBatch) -> np.ndarray:
    return np.column_stack([batch.cursors[:, _CURSOR], batch.closeness]).astype(np.float32)


_PARTS = {"values": _values, "targets": _targets, "registers": _registers}
_PARTS |= {"program": _program, "cursor": _cursor}


def observe(batch: SynthesisBatch, parts: Iterable[str] = _PARTS) -> dict[str, np.ndarray]:
    """A batch's observations: the parts asked for, each with a row for every episode."""
    return {name: _PARTS[name](batch).reshape(batch.count, -1) for name in parts}
