"""A constant table as byte permutations, which hold eight bytes each, and selections."""

from collections.abc import Callable, Sequence

from .emitter import MAX_LIFTED, ZERO, Emitter, TooLong, Word, word

_BYTES = 8


def looked_up(emit: Emitter, index: Word, entries: Sequence[int], bits: int) -> list[Word]:
    """`index` has no bits set beyond those that the table needs."""
    if len(entries) > _BYTES * MAX_LIFTED:
        raise TooLong

    def chosen(options: Sequence[Word], first_bit: int) -> Word:
        while options[1:]:
            test = emit("ISETP.NE", emit("LOP.AND", index, word(1 << first_bit)), ZERO)
            pairs = zip(options[::2], [*options[1::2], options[-1]], strict=False)
            options, first_bit = [emit("SEL", y, x, test) for x, y in pairs], first_bit + 1
        return options[0]

    def permuted(values: list[int], size: int, selector: Callable[[Word], Word]) -> Word:
        count = _BYTES // size
        data = b"".join(x.to_bytes(size, "little") for x in values)
        numbers = [
            int.from_bytes(data[at : at + _BYTES], "little") for at in range(0, len(data), _BYTES)
        ]
        picks = selector(emit("LOP.AND", index, word(count - 1)))
        options = [emit("PRMT", word(x), picks, word(x >> 32)) for x in numbers]
        return chosen(options, count.bit_length() - 1)

    def one_word(values: list[int]) -> Word:
        varying = [at for at in range(4) if len({x >> 8 * at & 0xFF for x in values}) > 1]
        if len(values) <= 4 and bits > 16 or not varying:
            return chosen([word(x) for x in values], 0)
        if bits == 16 and varying[1:]:
            return permuted(values, 2, lambda x: emit("IMAD", x, word(0x22), word(0x10)))
        result: Word = word(values[0])
        for at in varying:
            byte = permuted([x >> 8 * at & 0xFF for x in values], 1, lambda x: x)
            result = (
                byte if bits == 8 else emit("PRMT", result, word(0x3210 ^ (4 ^ at) << 4 * at), byte)
            )
        return result

    return [one_word([x >> at & 0xFFFFFFFF for x in entries]) for at in range(0, bits, 32)]
