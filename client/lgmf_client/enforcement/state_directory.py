"""Check that a site's state directory (`--home`) is on durable storage, and lock it."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from lgmf_core.support.errors import LgmfError
from lgmf_core.support.storage import make_private_directory

# File systems on which a lock may not be exclusive, or a flushed write may be lost.
SHARED_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "davfs", "afs", "ceph", "lustre"),
    *("gpfs", "beegfs", "9p", "drvfs", "vboxsf", "virtiofs", "fuse", "macfuse", "osxfuse"),
}
LOCAL_FUSE_FILE_SYSTEMS = {"fuse.fuse-overlayfs"}
IN_MEMORY_FILE_SYSTEMS = {"tmpfs", "ramfs"}


def require_durable_storage(path: Path, *, is_synthetic: bool) -> None:
    """Raise LgmfError unless the file system of `path` can hold a ledger safely.

    Synthetic data needs no privacy, so its ledger may be on an in-memory file system.
    """
    if sys.platform == "win32":
        raise LgmfError(
            "Windows cannot flush a directory or apply the permissions that the ledger relies on. "
            "Run LGMF under WSL 2, with --home on the Linux disk."
        )
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real_path = path.resolve()
    ancestors = (real_path, *real_path.parents)
    fs_type = next((mounts[directory] for directory in ancestors if directory in mounts), "")
    if fs_type.partition(".")[0] in SHARED_FILE_SYSTEMS and fs_type not in LOCAL_FUSE_FILE_SYSTEMS:
        reason = "a shared file system, where locks and flushed writes cannot be relied on"
    elif fs_type in IN_MEMORY_FILE_SYSTEMS and not is_synthetic:
        reason = "which is lost when the machine restarts"
    else:
        return
    raise LgmfError(
        f"{path} is on {fs_type}, {reason}. The privacy ledger would not be safe. Move it to a "
        "local disk."
    )


@contextmanager
def lock_state_directory(state_directory: Path) -> Iterator[None]:
    """Create `state_directory` if necessary, and hold its exclusive lock.

    Raises:
        LgmfError: It is not writable, or another process holds the lock.
    """
    try:
        make_private_directory(state_directory)
        tempfile.TemporaryFile(dir=state_directory).close()
        lock = FileLock(state_directory / ".join.lock").acquire(timeout=0)
    except Timeout:
        raise LgmfError(
            f"{state_directory}: another `join` is using this directory. Stop it, or wait for it "
            "to finish."
        ) from None
    except OSError as error:
        raise LgmfError(
            f"{state_directory}: cannot be used as a home ({error.strerror}). Give --home a "
            "directory that this user owns and can write to."
        ) from None
    with lock:
        yield
