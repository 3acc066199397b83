"""Counter-based random numbers: Philox-4x32, keyed and scaled so as to give Triton's values."""

from typing import Any

from kiln._jit import types
from kiln.language import core, math

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_BELOW_2_TO_THE_MINUS_31 = 4.6566127342e-10


def _split_words(number: Any) -> tuple[Any, Any]:
    wide = core.cast(number, types.uint64)
    return wide.to(types.uint32), (wide >> 32).to(types.uint32)


def philox(seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, n_rounds: int = 10) -> tuple[Any, ...]:
    """Of four counters of 32 bits."""
    key = _split_words(seed)
    words: Any = [core.cast(word, types.uint32, bitcast=True) for word in (c0, c1, c2, c3)]
    for _ in range(n_rounds):
        words = (
            math.umulhi(words[2], _MULTIPLIERS[1]) ^ words[1] ^ key[0],
            words[2] * _MULTIPLIERS[1],
            math.umulhi(words[0], _MULTIPLIERS[0]) ^ words[3] ^ key[1],
            words[0] * _MULTIPLIERS[0],
        )
        key = key[0] + _KEY_STEPS[0], key[1] + _KEY_STEPS[1]
    return tuple(words)


def randint4x(seed: Any, offset: Any, n_rounds: int = 10) -> tuple[Any, ...]:
    """Four tensors of uint32, with the shape of `offset`."""
    low, high = _split_words(offset)
    zeros = core.zeros_like(low)
    is_long = getattr(offset, "dtype", types.int64).itemsize == 8
    return philox(seed, low, high if is_long else zeros, zeros, zeros, n_rounds)


def uint_to_uniform_float(x: Any) -> Any:
    """In [0, 1)."""
    bits = x.dtype.primitive_bitwidth
    signed = core.cast(x, types.int64 if bits == 64 else types.int32, bitcast=True)
    return (signed ^ (signed >> (bits - 1))) * (_BELOW_2_TO_THE_MINUS_31 * 2.0 ** (32 - bits))


def pair_uniform_to_normal(u1: Any, u2: Any) -> tuple[Any, Any]:
    """The Box-Muller transform."""
    radius = math.sqrt(math.log(core.maximum(u1, 1e-7)) * -2.0)
    angle = u2 * 6.283185307179586
    return radius * math.cos(angle), radius * math.sin(angle)


def rand4x(seed: Any, offsets: Any, n_rounds: int = 10) -> tuple[Any, ...]:
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


def randn4x(seed: Any, offset: Any, n_rounds: int = 10) -> tuple[Any, ...]:
    uniform = rand4x(seed, offset, n_rounds)
    return pair_uniform_to_normal(*uniform[:2]) + pair_uniform_to_normal(*uniform[2:])


def randint(seed: Any, offset: Any, n_rounds: int = 10) -> Any:
    return randint4x(seed, offset, n_rounds)[0]


def rand(seed: Any, offset: Any, n_rounds: int = 10) -> Any:
    return rand4x(seed, offset, n_rounds)[0]


def randn(seed: Any, offset: Any, n_rounds: int = 10) -> Any:
    return randn4x(seed, offset, n_rounds)[0]
