"""How the backend uses a message's 64-bit tag: torch's tag, then the sender's rank, then a bit for its own messages."""

from .. import Tag

_RANK_SHIFT = 32
_LOW = (1 << _RANK_SHIFT) - 1
_OWN = 1 << 63


def message(sender: int, tag: int) -> int:
    return sender << _RANK_SHIFT | tag & _LOW


def from_anyone(tag: int) -> Tag:
    return Tag.masked(tag & _LOW, _OWN | _LOW)


def sender(tag: int) -> int:
    return tag >> _RANK_SHIFT


def monitored_barrier(number: int) -> int:
    return _OWN | number
