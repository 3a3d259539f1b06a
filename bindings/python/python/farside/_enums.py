"""The choices that calls take by name."""

import enum


class Access(enum.IntFlag):
    """What peers may do to a region. Combine rights with `|`."""

    NONE = 0
    READ = 1
    WRITE = 2
    ATOMIC = 4
    READ_WRITE = READ | WRITE
    ALL = READ | WRITE | ATOMIC


class Op(enum.StrEnum):
    """A reduction. Calls take its value too, as in `"sum"`.

    Integers wrap on overflow. The bitwise and logical operators take integers and booleans only.
    """

    SUM = "sum"
    PRODUCT = "product"
    MIN = "min"
    MAX = "max"
    AVERAGE = "average"
    BIT_AND = "bit_and"
    BIT_OR = "bit_or"
    BIT_XOR = "bit_xor"
    AND = "and"
    OR = "or"
    XOR = "xor"
