"""Fixed-point encoding in modular integers, which masks hide perfectly and which add exactly."""

from typing import NamedTuple

import numpy as np

from lgmf_core.privacy.secure_aggregation.keystream import Words
from lgmf_core.stats.histograms import FloatArray

MAX_SITES = 1024
MAX_DIGIT = 2**63 // MAX_SITES


class Encoding(NamedTuple):
    """The representation value = Σᵢ digitᵢ · scales[i], with one word per signed digit.

    Attributes:
        scales: The value of one unit of each digit, most significant first.
        word_bytes: The size of a word.
        max_digit: The bound on the magnitude of one site's most significant digit.
    """

    scales: tuple[float, ...]
    word_bytes: int = 8
    max_digit: int = MAX_DIGIT

    @property
    def word_dtype(self) -> np.dtype[np.unsignedinteger]:
        return np.dtype(f"u{self.word_bytes}")


NARROW = Encoding((2.0**-28,))
# Raw anatomy and its squares span too many orders of magnitude for one digit.
WIDE = Encoding((2.0**40, 2.0**-12, 2.0**-64))


def build_compact_encoding(max_total: int) -> Encoding:
    """Return the finest 32-bit encoding that represents any total within ±`max_total`."""
    return Encoding((2.0 ** (max_total.bit_length() - 31),), 4, 2**31 - 1)


def get_max_value(encoding: Encoding) -> float:
    """Return the exclusive bound on the magnitude of a value that one site may encode."""
    return encoding.max_digit * encoding.scales[0]


def encode_values(values: FloatArray, encoding: Encoding) -> Words:
    """Encode a vector as `len(encoding.scales) · len(values)` words.

    Raises:
        OverflowError: A value is NaN, or large enough to wrap the total. It is never clipped.
    """
    remainder = np.asarray(values, dtype=np.float64)
    if not max(remainder.max(initial=0), -remainder.min(initial=0)) < get_max_value(encoding):
        raise OverflowError(f"values must lie within ±{get_max_value(encoding):.3g}")
    digits = np.empty((len(encoding.scales), len(remainder)), dtype=f"i{encoding.word_bytes}")
    for index, scale in enumerate(encoding.scales):
        if index:
            remainder = remainder - digits[index - 1] * encoding.scales[index - 1]
        np.rint(remainder * (1 / scale), out=digits[index], casting="unsafe")
    return digits.ravel().view(encoding.word_dtype)


def decode_words(words: Words, encoding: Encoding) -> FloatArray:
    """Decode the output of `encode_values`, or a modular sum of such outputs."""
    digits = words.view(f"i{encoding.word_bytes}").reshape(len(encoding.scales), -1)
    values: FloatArray = (digits * np.array(encoding.scales)[:, None]).sum(0)
    return values
