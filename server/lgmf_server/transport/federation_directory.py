"""The coordinator's directory, which holds all of a federation's persistent state."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from lgmf_core.support.errors import LgmfError
from lgmf_core.support.storage import make_private_directory
from lgmf_core.transport.address import Address
from lgmf_core.transport.invite import Invite
from lgmf_server.transport import DEFAULT_INVITE_DAYS
from lgmf_server.transport.certificate_authority import CertificateAuthority
from lgmf_server.transport.site_registry import SiteRegistry

MAX_INVITE_DAYS = 365


class FederationDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.authority = CertificateAuthority(path / "keys")
        self.study_file = path / "study.yaml"
        self.results_directory = path / "results"
        self.studies_directory = path / "studies"
        self.log_file = path / "coordinator.log"
        self.status_file = path / "status.json"
        self._registry_file = path / "roster.json"
        self._registry_cache: tuple[bytes, SiteRegistry] | None = None
        if not self._registry_file.is_file():
            raise LgmfError(f"{path}: not a federation. Create one with `lgmf-server init`.")

    @classmethod
    def create(
        cls,
        path: Path,
        address: Address,
        sites: Sequence[str],
        study_text: str,
        *,
        bind: Address | None = None,
        days: float = DEFAULT_INVITE_DAYS,
    ) -> Self:
        """Create a federation in a new or empty directory.

        Args:
            path: The directory.
            address: The public address that sites connect to.
            sites: The names of the sites to invite.
            study_text: The initial content of study.yaml.
            bind: The listening address, if it differs from `address`.
            days: The number of days until the invites expire.
        """
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise LgmfError(f"{path}: already in use. Give a new or empty directory.")
        make_private_directory(path)
        # An invalid site name or an interruption must leave the directory empty for a retry.
        with tempfile.TemporaryDirectory(dir=path, prefix=".draft-") as draft_path:
            registry = SiteRegistry(address=str(address), bind=str(bind) if bind else None)
            registry.write(Path(draft_path, "roster.json"))
            draft = cls(Path(draft_path))
            draft.authority.create_root_certificate()
            draft.invite_sites(sites, days)
            draft.study_file.write_text(study_text, encoding="utf-8")
            for name in ("keys", "invites", "study.yaml", "roster.json"):
                Path(draft_path, name).rename(path / name)
        return cls(path)

    @property
    def registry(self) -> SiteRegistry:
        """The current registry. The `invite` and `revoke` commands change it concurrently."""
        content, cached = self._registry_file.read_bytes(), self._registry_cache
        if cached is None or cached[0] != content:
            cached = self._registry_cache = content, SiteRegistry.read(self._registry_file)
        return cached[1]

    @contextmanager
    def edit_registry(self) -> Iterator[SiteRegistry]:
        """Yield the registry under a file lock, and save it unless the block raises."""
        with FileLock(self.path / ".roster.lock"):
            registry = SiteRegistry.read(self._registry_file)
            yield registry
            registry.write(self._registry_file)

    def get_invite_path(self, site: str) -> Path:
        return self.path / "invites" / f"{site}.invite"

    def invite_sites(self, sites: Sequence[str], days: float = DEFAULT_INVITE_DAYS) -> None:
        if not 0 < days <= MAX_INVITE_DAYS:
            raise LgmfError(f"--days is {days:g}. Give more than 0 and at most {MAX_INVITE_DAYS}.")
        if duplicates := sorted({site for site in sites if sites.count(site) > 1}):
            raise LgmfError(f"{', '.join(duplicates)}: named twice. Name each site once.")
        expires_at = datetime.now(UTC) + timedelta(days=days)
        with self.edit_registry() as registry:
            tokens = {site: registry.invite_site(site, expires_at) for site in sites}
            for site, token in tokens.items():
                Invite(
                    site=site,
                    partners=[name for name in registry.expected_sites if name != site],
                    address=registry.address,
                    ca_certificate=self.authority.certificate,
                    token=token,
                    expires_at=expires_at,
                ).write(self.get_invite_path(site))

    def revoke_site(self, site: str) -> None:
        with self.edit_registry() as registry:
            registry.revoke_site(site)

    @contextmanager
    def acquire_run_lock(self) -> Iterator[None]:
        """Exclude other coordinators. The lock is released even if the process is killed."""
        make_private_directory(self.path)
        lock = self._create_run_lock()
        try:
            lock.acquire(timeout=2)  # `is_running` holds it briefly.
        except Timeout:
            raise LgmfError(
                f"{self.path}: a coordinator is already running here. "
                "Watch it with `lgmf-server status`, or stop it first."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def is_running(self) -> bool:
        try:
            with self._create_run_lock().acquire(timeout=0):
                return False
        except Timeout:
            return True

    def _create_run_lock(self) -> FileLock:
        return FileLock(self.path / ".run.lock")
