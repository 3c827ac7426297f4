"""Sizes rounded up to whole blocks, tiles and buffers."""


def cdiv(count: int, size: int) -> int:
    """How many blocks of `size` it takes to hold `count`."""
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    """The smallest multiple of `size` that is at least `count`."""
    return cdiv(count, size) * size


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(0, count - 1).bit_length()
