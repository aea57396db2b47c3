"""Source text as a caller may hand it over, having read the file itself."""


def without_mark(text: str) -> str:
    """`open(path).read()` leaves a UTF-8 byte-order mark in."""
    return text.removeprefix("\ufeff")
