"""Exponential and logarithm on lanes, to float32 accuracy."""

import math

from gradsurgery_integrations._simd.kernels import inlined
from gradsurgery_integrations._simd.lanes import Lanes, at_least, biased_exponent, shift_exponent

# Adding this to a small float32 leaves the nearest integer in the low mantissa bits.
_ROUNDER = 1.5 * 2**23
_LN2 = math.log(2)


@inlined
def exp2(power: Lanes) -> Lanes:
    """2**power for power <= 0, floored at 2**-40 so that no later product is subnormal."""
    power = at_least(power, -40.0)
    carrier = power + _ROUNDER
    f = power - (carrier - _ROUNDER)
    square = f * f  # terms in pairs: the pixel loops are bound by latency
    tail = (0.240222421 + f * 0.0555073374) + square * (0.00967151265 + f * 0.00132647272)
    return shift_exponent((1.0 + f * 0.693146978) + square * tail, carrier)


@inlined
def log(value: Lanes) -> Lanes:
    """The natural logarithm of positive, finite values."""
    exponent = biased_exponent(value) - 127.0
    mantissa = shift_exponent(value, _ROUNDER - exponent)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    q = s * s
    series = 2.0 + q * (
        2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11 + q * (2 / 13)))))
    )
    return exponent * _LN2 + s * series
