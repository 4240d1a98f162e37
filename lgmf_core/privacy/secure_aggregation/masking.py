"""Secure aggregation by double masking (after Bonawitz et al. 2017) among a request's sites.

Site i sends xᵢ + PRG(bᵢ) + Σⱼ ±PRG(sᵢⱼ). Each pairwise seed sᵢⱼ is derived from the two sites' keys
and the digest of the request, which lists the participating sites. Pairwise seeds are never
revealed, so pairwise masks cancel only if all listed sites responded to an identical request. The
protocol has no dropout list that a coordinator could falsify.

A site reveals its self-mask seed bᵢ once all sites have responded. After a dropout the other sites
discard their seeds, and the query is repeated without that site. The first attempt, including any
late response, then remains masked.
"""

import hmac
import secrets
from collections.abc import Iterable, Sequence

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from lgmf_core.privacy.secure_aggregation.identity import (
    KEY_BYTES,
    SIGNATURE_BYTES,
    Identity,
    PublicIdentity,
)
from lgmf_core.privacy.secure_aggregation.keystream import Words, add_keystreams

SIGNED_KEY_BYTES = KEY_BYTES + SIGNATURE_BYTES
# The number of neighbours on each side in the ring of sites. Up to 25 sites, all are neighbours.
NEIGHBOUR_RADIUS = 12


def get_neighbour_indices(site_index: int, site_count: int, colluding_count: int) -> set[int]:
    """Return the indices of the sites with which `site_index` shares pairwise masks.

    A ring lattice of radius r stays connected when fewer than 2r nodes are removed, so colluding
    sites can unmask only the total of all other sites.
    """
    radius = max(NEIGHBOUR_RADIUS, colluding_count // 2 + 1)
    offsets = range(-radius, radius + 1)
    return {(site_index + offset) % site_count for offset in offsets} - {site_index}


class Masker:
    """One site's ephemeral X25519 key for one plan. It is not stored, which gives forward secrecy.

    Attributes:
        key_context: The `Plan.key_context` for which the key is signed.
        signed_key: The public key, followed by the site's signature of it and `key_context`.
    """

    def __init__(self, identity: Identity, key_context: str, secret: bytes | None = None) -> None:
        self.key_context = key_context
        self._key = X25519PrivateKey.from_private_bytes(secret or secrets.token_bytes(KEY_BYTES))
        public_key = self._key.public_key().public_bytes_raw()
        statement = _build_statement(key_context, public_key)
        self.signed_key = public_key + identity.sign_statement(statement)
        self._shared_secrets: dict[tuple[str, bytes], bytes] = {}

    def add_masks(
        self,
        words: Words,
        partners: Sequence[tuple[PublicIdentity, bytes]],
        request_digest: bytes,
        seed: bytes,
    ) -> None:
        """Add the self mask and one pairwise mask per partner to `words`, in place.

        Args:
            words: The site's encoded contribution.
            partners: Each neighbour's public identity and signed key.
            request_digest: The digest that binds the pairwise masks to one request.
            seed: The self-mask seed bᵢ.
        """
        added_seeds, subtracted_seeds = [seed], list[bytes]()
        for partner, signed_key in partners:
            seeds = added_seeds if signed_key > self.signed_key else subtracted_seeds
            shared_secret = self.derive_shared_secret(partner, signed_key)
            # `hmac.digest` would release the GIL to another site's thread once per partner.
            seeds.append(hmac.new(shared_secret, request_digest, "sha256").digest())
        add_keystreams(words, added_seeds, subtracted_seeds)

    def derive_shared_secret(self, partner: PublicIdentity, signed_key: bytes) -> bytes:
        """Return the Diffie-Hellman secret shared with `partner`, which is cached.

        Raises:
            ValueError: `partner` did not sign `signed_key` for this `key_context`.
        """
        cache_key = partner.signing_key, signed_key
        if cache_key not in self._shared_secrets:
            if not is_signed_key(partner, self.key_context, signed_key):
                raise ValueError(f"{partner.name!r} did not sign its key for this study")
            secret = self._key.exchange(X25519PublicKey.from_public_bytes(signed_key[:KEY_BYTES]))
            # The signatures are hashed too, so copying another site's key gives a different mask.
            both_keys = b"".join(sorted([self.signed_key, signed_key]))
            self._shared_secrets[cache_key] = hmac.digest(secret, both_keys, "sha256")
        return self._shared_secrets[cache_key]


def is_signed_key(public_identity: PublicIdentity, key_context: str, signed_key: bytes) -> bool:
    """Return whether `public_identity` signed this ephemeral key for `key_context`."""
    return public_identity.is_valid_signature(
        _build_statement(key_context, signed_key[:KEY_BYTES]), signed_key[KEY_BYTES:]
    )


def remove_self_masks(total: Words, seeds: Iterable[bytes]) -> None:
    """Subtract every site's self mask from the sum of all contributions, in place."""
    add_keystreams(total, (), seeds)


def _build_statement(key_context: str, public_key: bytes) -> bytes:
    return b"lgmf/study key/" + key_context.encode() + public_key
