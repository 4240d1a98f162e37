"""Atomic and owner-only file writes. A crash leaves either the old version or the new one."""

import os
import secrets
from pathlib import Path


def open_owner_only(name: str, flags: int) -> int:
    """Open a file descriptor, creating the file with mode 0o600. It is an `opener` for `open`."""
    return os.open(name, flags, 0o600)


def make_private_directory(directory: Path) -> None:
    """Create `directory` with mode 0o700, or remove its group and other permissions."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (mode := directory.stat().st_mode) & 0o077:
        directory.chmod(mode & 0o700)


def write_atomically(path: Path, content: bytes, *, private: bool = False) -> None:
    """Replace `path` with `content` durably. With `private`, only its owner may read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(temporary_path, "xb", opener=open_owner_only if private else None) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    # The rename is durable only after the directory is synchronised too.
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)
