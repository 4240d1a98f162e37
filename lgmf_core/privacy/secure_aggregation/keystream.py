"""A cryptographic pseudorandom generator (PRG): AES-256 in counter mode."""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

type Words = NDArray[np.unsignedinteger]

# A chunk of this size stays in the CPU cache between encryption and addition.
CHUNK_WORDS = 65_536
_ZEROS = memoryview(bytes(8 * CHUNK_WORDS))
# GCM encrypts in counter mode too, and OpenSSL runs it on wider instructions. Its tag is unused.
_COUNTER_MODE = modes.GCM(bytes(12))


def add_keystreams(
    words: Words, added_keys: Iterable[bytes], subtracted_keys: Iterable[bytes] = ()
) -> None:
    """Add or subtract each key's keystream to `words` in place, modulo the word size.

    The nonce is fixed, so a key must mask only one vector.
    """
    # `update_into` requires one extra cipher block.
    buffer = np.empty(min(CHUNK_WORDS, len(words)) + 4, dtype=words.dtype.newbyteorder("<"))
    buffer_bytes = buffer.view(np.uint8).data
    chunks = [words[start : start + CHUNK_WORDS] for start in range(0, len(words), CHUNK_WORDS)]
    for operation, keys in ((np.add, added_keys), (np.subtract, subtracted_keys)):
        for key in keys:
            cipher = Cipher(algorithms.AES(key), _COUNTER_MODE).encryptor()
            for chunk in chunks:
                cipher.update_into(_ZEROS[: chunk.nbytes], buffer_bytes)
                operation(chunk, buffer[: len(chunk)], out=chunk)


def generate_random_words(word_count: int, key: bytes) -> NDArray[np.uint64]:
    """Return the first `word_count` 64-bit words of the keystream of `key`."""
    cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(cipher.update(bytes(8 * word_count)), "<u8")
