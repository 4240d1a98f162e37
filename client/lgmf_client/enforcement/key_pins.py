"""Pin partners' keys, so that the coordinator cannot replace a partner with a site it controls."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

from lgmf_core.privacy.secure_aggregation.identity import PublicIdentity
from lgmf_core.support.errors import RefusedError
from lgmf_core.support.serialisation import StoredFile

log = logging.getLogger(__name__)


class KeyPins(StoredFile):
    description = "a list of partners' fingerprints"

    fingerprints: dict[str, str]


def read_key_pins(path: Path) -> dict[str, str]:
    """Return the pinned fingerprints by site name. A missing file has none."""
    return KeyPins.read(path).fingerprints if path.exists() else {}


def pin_partner_keys(
    partners: Iterable[PublicIdentity], path: Path, accepted: Collection[str]
) -> None:
    """Pin the keys of all `partners` in the file `path`, or of none.

    Args:
        partners: The other sites of the plan.
        path: The site's pin file for this federation.
        accepted: Names and fingerprints. A name accepts the first key seen under it. A fingerprint
            accepts that key, even if it replaces a pinned one.

    Raises:
        RefusedError: A new key is not accepted.
    """
    pins = read_key_pins(path)
    fingerprints = {partner.name: partner.fingerprint for partner in partners}
    new_pins = {name: key for name, key in fingerprints.items() if pins.get(name) != key}
    for name, fingerprint in new_pins.items():
        if fingerprint not in accepted and (name in pins or name not in accepted):
            problem = "has changed its key" if name in pins else "is not an accepted partner"
            raise RefusedError(
                f"{name!r} {problem}. Confirm the fingerprint {fingerprint} with that site "
                "directly, then add it to `partners` in the policy."
            )
    if new_pins:
        KeyPins(fingerprints=pins | new_pins).write(path)
    for name, fingerprint in new_pins.items():
        log.info("Pinned %s: %s", name, fingerprint)
