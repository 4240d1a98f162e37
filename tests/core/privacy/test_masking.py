import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from scipy.sparse.csgraph import connected_components

from lgmf_core.privacy import mechanisms
from lgmf_core.privacy.mechanisms import add_gaussian_noise, sample_gaussian_noise
from lgmf_core.privacy.secure_aggregation import fixed_point, masking
from lgmf_core.privacy.secure_aggregation.identity import Identity, PublicIdentity
from lgmf_core.privacy.secure_aggregation.keystream import (
    CHUNK_WORDS,
    add_keystreams,
    generate_random_words,
)
from lgmf_core.privacy.secure_aggregation.masking import (
    Masker,
    get_neighbour_indices,
    remove_self_masks,
)

IDENTITIES = [Identity.generate() for _ in range(30)]
SITES = [
    identity.build_public_identity(f"site {index}") for index, identity in enumerate(IDENTITIES)
]
MASKERS = [Masker(identity, "study") for identity in IDENTITIES]
WORDS = np.arange(30 * 50, dtype=np.uint64).reshape(30, 50)


def apply_pairwise_masks(site_count, request_digest=b"round 1"):
    words = WORDS[:site_count].copy()
    for site_index, row in enumerate(words):
        neighbour_indices = get_neighbour_indices(site_index, site_count, 1)
        partners = [(SITES[index], MASKERS[index].signed_key) for index in neighbour_indices]
        seed = bytes([site_index]) * 32
        MASKERS[site_index].add_masks(row, partners, request_digest, seed)
        remove_self_masks(row, [seed])
    return words


@pytest.mark.parametrize("site_count", [3, 24, 25, 26, 30])
def test_masks_cancel_in_the_total(site_count):
    assert np.array_equal(apply_pairwise_masks(site_count).sum(0), WORDS[:site_count].sum(0))


def test_masks_cancel_in_no_proper_subset():
    masked_words = apply_pairwise_masks(6)
    for size in range(1, 6):
        for subset in map(list, itertools.combinations(range(6), size)):
            assert not (masked_words[subset].sum(0) == WORDS[subset].sum(0)).any()


def test_masks_depend_on_the_request_digest():
    assert not (apply_pairwise_masks(3) == apply_pairwise_masks(3, b"round 2")).any()


@pytest.mark.parametrize("colluding_count", [1, 23, 24, 31])
def test_honest_sites_stay_connected_when_colluders_surround_one(colluding_count):
    site_count, half_count = 100, colluding_count // 2
    honest_sites = [0, *range(1 + half_count, site_count - (colluding_count - half_count))]
    adjacency = [
        np.isin(honest_sites, list(get_neighbour_indices(index, site_count, colluding_count)))
        for index in honest_sites
    ]
    assert connected_components(np.array(adjacency))[0] == 1
    assert len(get_neighbour_indices(0, site_count, 1)) == 2 * masking.NEIGHBOUR_RADIUS


def test_signed_key_is_valid_only_for_its_signer_and_context():
    for signed_key in (MASKERS[2].signed_key, Masker(IDENTITIES[1], "another study").signed_key):
        with pytest.raises(ValueError, match="did not sign"):
            MASKERS[0].derive_shared_secret(SITES[1], signed_key)


def test_copied_public_key_gives_a_different_shared_secret():
    public_key = MASKERS[1].signed_key[:32]
    signature = IDENTITIES[2].sign_statement(masking._build_statement("study", public_key))
    original_secret = MASKERS[0].derive_shared_secret(SITES[1], MASKERS[1].signed_key)
    assert MASKERS[0].derive_shared_secret(SITES[2], public_key + signature) != original_secret


def test_long_term_key_does_not_determine_the_ephemeral_key():
    new_masker, partner = Masker(IDENTITIES[0], "study"), (SITES[1], MASKERS[1].signed_key)
    assert new_masker.derive_shared_secret(*partner) != MASKERS[0].derive_shared_secret(*partner)


@pytest.mark.parametrize("value", [0, 1 / 3, 1e4 + 2**-27])
@pytest.mark.parametrize("noise_std", [0.01, 3.9, 6e4])
def test_noise_covers_every_grid_point_for_any_input(monkeypatch, value, noise_std):
    step = np.diff(np.unique(add_gaussian_noise(np.zeros(10_000), noise_std, bytes(32)))).min()
    radius = int(17 * noise_std / step)
    targets = (np.rint(value / step) + np.arange(-radius, radius + 1)) * step
    z_scores = (targets - value) / noise_std
    outcomes = [int(probability * 2.0**244) for probability in special.ndtr(-np.abs(z_scores))]
    words = np.array(
        [[outcome >> shift & 2**64 - 1 for outcome in outcomes] for shift in (192, 128, 64, 0)],
        np.uint64,
    )
    words[0] = np.where(z_scores > 0, ~(words[0] << np.uint64(12)), words[0] << np.uint64(12))
    monkeypatch.setattr(mechanisms, "generate_random_words", lambda count, key: words.ravel())
    assert np.array_equal(add_gaussian_noise(np.full(len(targets), value), noise_std, b""), targets)


def test_most_extreme_sample_is_within_max_noise_z(monkeypatch):
    words = np.array([0, 2**64 - 1, *[0] * 6], np.uint64)
    monkeypatch.setattr(mechanisms, "generate_random_words", lambda count, key: words)
    lowest, highest = sample_gaussian_noise(2, b"")
    assert 18 < -lowest == highest < mechanisms.MAX_NOISE_Z


def test_public_identity_with_a_replaced_key_is_invalid():
    with pytest.raises(ValueError, match="not signed"):
        PublicIdentity(**SITES[0].model_dump() | {"exchange_key": SITES[1].exchange_key})


def test_keystream_does_not_repeat_between_chunks():
    words = generate_random_words(2 * CHUNK_WORDS + 3, bytes(32))
    assert len(np.unique(words)) == len(words)


def test_noise_is_standard_normal():
    assert stats.kstest(sample_gaussian_noise(100_000, bytes(32)), "norm").pvalue > 0.01


@given(st.lists(st.floats(-1e27, 1e27), min_size=1, max_size=30))
def test_wide_encoding_preserves_large_and_small_totals(values):
    total = sum(
        fixed_point.encode_values(np.array([value, value * 1e-30]), fixed_point.WIDE)
        for value in values
    )
    expected, tolerance = sum(values), 1e-14 * max(map(abs, values))
    large_total, small_total = fixed_point.decode_words(total, fixed_point.WIDE)
    assert abs(large_total - expected) <= tolerance + 1e-17
    assert abs(small_total - expected * 1e-30) <= tolerance * 1e-30 + 1e-17


@pytest.mark.parametrize("value", [1e9, -1e9, np.inf, np.nan])
def test_out_of_range_value_raises_overflow_error(value):
    with pytest.raises(OverflowError):
        fixed_point.encode_values(np.array([0, value]), fixed_point.NARROW)


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=40), st.floats(-1, 1))
def test_compact_encoding_represents_any_total_within_its_bound(site_bounds, fraction):
    encoding = fixed_point.build_compact_encoding(sum(site_bounds))
    fractions = np.array([1, -1, fraction])
    words = [fixed_point.encode_values(bound * fractions, encoding) for bound in site_bounds]
    total = fixed_point.decode_words(np.sum(words, 0, dtype=np.uint32), encoding)
    assert np.abs(total / sum(site_bounds) - fractions).max() <= len(site_bounds) * 2**-31


@pytest.mark.parametrize("word_dtype", [np.uint32, np.uint64])
def test_mask_equals_the_aes_ctr_keystream(word_dtype):
    words = np.zeros(2 * CHUNK_WORDS + 6, dtype=word_dtype)
    add_keystreams(words, [bytes(32)])
    assert words.tobytes() == generate_random_words(4 + words.nbytes // 8, bytes(32))[4:].tobytes()


def test_total_of_max_sites_does_not_wrap():
    max_value = np.nextafter(fixed_point.get_max_value(fixed_point.NARROW), 0)
    words = fixed_point.encode_values(np.array([max_value, -max_value]), fixed_point.NARROW)
    total = fixed_point.decode_words(words * np.uint64(fixed_point.MAX_SITES), fixed_point.NARROW)
    assert np.allclose(total / fixed_point.MAX_SITES, [max_value, -max_value])
