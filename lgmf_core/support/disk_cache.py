"""Read and write cache files, and digest the source code that their contents depend on.

A cache file holds patient data, so only its owner can read it. It is replaced atomically, and a
missing, stale or corrupt file is a cache miss.
"""

import hashlib
import inspect
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import IO
from zipfile import BadZipFile, ZipFile

READ_ERRORS = (OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError, BadZipFile)


def read_cache_file[T](path: Path, decode: Callable[[IO[bytes]], T]) -> T | None:
    """Return `decode(file)`, or None if the file is missing or corrupt."""
    with suppress(*READ_ERRORS), path.open("rb") as file:
        return decode(file)
    return None


@contextmanager
def replace_cache_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield an owner-only temporary file, which replaces `path` if the block succeeds.

    Its name starts with `path.name`, so a glob for an entry also finds what a killed process left.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary_name = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
        Path(temporary_name).replace(path)
    finally:
        Path(temporary_name).unlink(missing_ok=True)


def read_cache_archive[T](path: Path, signature: str, decode: Callable[[ZipFile], T]) -> T | None:
    """Return `decode(archive)`, or None unless the archive is intact and has this `signature`."""

    def decode_if_current(file: IO[bytes]) -> T | None:
        with ZipFile(file) as archive:
            return decode(archive) if archive.read("signature").decode() == signature else None

    return read_cache_file(path, decode_if_current)


def write_cache_archive(path: Path, signature: str, members: Iterable[tuple[str, bytes]]) -> None:
    """Write a zip archive, whose CRCs detect corruption. A full or read-only disk is ignored.

    Args:
        path: The file to replace.
        signature: A digest of every input that the contents depend on.
        members: Names and contents. They are streamed, so a generator bounds the memory used.
    """
    with suppress(OSError), replace_cache_file(path) as file, ZipFile(file, "w") as archive:
        archive.writestr("signature", signature)
        for name, content in members:
            archive.writestr(name, content)


def compute_source_digest(*targets: ModuleType | type | None) -> str:
    """Digest each package's source files, or the one file that defines a module or a class.

    Unlike a version number, the digest changes with every edit.
    """
    digest = hashlib.sha256()
    for target in filter(None, targets):
        path = Path(getattr(inspect.getmodule(target), "__file__", None) or "")
        for file in sorted(path.parent.rglob("*.py")) if path.name == "__init__.py" else [path]:
            # A class defined in an interactive session has no source file.
            digest.update(file.read_bytes() if file.is_file() else repr(id(target)).encode())
    return digest.hexdigest()
