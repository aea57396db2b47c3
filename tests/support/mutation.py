"""Damages files as editors, transfers and careless hands do."""

import os
import random
import re

# More rounds for a long run: PTXGYM_FUZZ=100 pytest -k mutated
EFFORT = int(os.environ.get("PTXGYM_FUZZ", "1"))
_PIECES = [b"9" * 19, b"9" * 5000, b"-1", b"0", b"1e999", b"nan", b"0x", b"\xff" * 4, bytes(4)]
_PIECES += [*(bytes([x]) for x in b'"(){}[]<>;,.@!%#\n\r\t -+*/'), b"/*", "²é٣".encode()]


def mutated(data, count, seed=0):
    rng = random.Random(seed)
    for _ in range(count * EFFORT):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            start = rng.randrange(len(changed) + 1)
            end = start + rng.choice([0, 1, 1, 4, 30])
            if rng.random() < 0.4 and (words := list(re.finditer(rb"\w+", bytes(changed)))):
                start, end = rng.choice(words).span()
            elsewhere = data[rng.randrange(len(data)) :][: rng.choice([2, 9, 60])]
            repeated = changed[start:end] * rng.choice([2, 300])
            pieces = [b"", rng.randbytes(min(end - start, 30)), elsewhere, repeated[:20_000]]
            changed[start:end] = rng.choice(pieces + rng.sample(_PIECES, 3))
        yield bytes(changed[: rng.randrange(len(changed) + 1)] if rng.random() < 0.1 else changed)
