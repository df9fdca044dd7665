"""How long to wait before trying again."""

from zlib import crc32


def pause_after(failures: int, first: int, longest: int, seed: str) -> int:
    """`first`, doubled for each further failure up to `longest`, less up to half.

    The jitter comes from `seed`, so work that failed together spreads out, and a test is repeatable.
    """
    full = min(first << min(failures - 1, 62), longest)
    return full - (full * crc32(f"{failures}:{seed}".encode(errors="replace")) >> 33)
