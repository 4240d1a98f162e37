"""FreeSurfer's `asegstats2table` and `aparcstats2table` output.

FastSurfer and SynthSeg use the same column names.
"""

import re

from lgmf_core.cohort.aliases import normalise_header

# The identifier column's header names the statistic: Measure:volume, lh.aparc.a2009s.area.
ASEG_HEADER = re.compile(r"measure:(\w+)", re.IGNORECASE)
APARC_HEADER = re.compile(r"[lr]h\.([\w.]+)\.\w+", re.IGNORECASE)

# Spelt as by `normalise_header`. An explicit list keeps out columns such as Left-handed.
STRUCTURES = """
    lateralventricle inflatvent inferiorlateralventricle x?(3rd|4th|5th)ventricle csf brainstem
    (cerebral|cerebellum)(whitematter|cortex|exterior) thalamus(proper)? caudate putamen pallidum
    hippocampus amygdala accumbens(area)? ventraldc vessel choroidplexus opticchiasm
    (non)?wmhypointensities unsegmentedwhitematter cc(mid)?(posterior|anterior|central)
    (brainseg|supratentorial)vol(notvent(surf|vox)?)? ventriclechoroidvol subcortgrayvol
    (cortex|corticalwhitematter|totalgray|mask)vol (brainseg|mask)voltoetiv surfaceholes
    (estimatedtotal|segmentedtotal|total)?intracranial [es]tiv
    hippocampal(tail|fissure) whole(hippocampus|hippocampal|amygdala|brainstem|thalamus)(head|body)?
    ((pre|para)?subiculum|ca[134]|molecularlayerhp|gcmldg)(head|body)? fimbria hata
    (lateral|basal|accessorybasal|central|medial|cortical|paralaminar)nucleus
    anterioramygdaloidareaaaa corticoamygdaloidtransition? medulla pons scp midbrain
""".split()  # noqa: SIM905
HEMISPHERE = "(left|right|[lr]h?)?"
STATISTIC = "(vol|volume|mean|std|min|max|range|snr|nvoxels|nvertices|area)?(mm[23])?"
SEGMENT = re.compile(f"{HEMISPHERE}({'|'.join(STRUCTURES)}){HEMISPHERE}{STATISTIC}")
PARCEL = re.compile(
    r"(\S+_)?[lr]h_\S+_(area|volume|thickness(std)?|(mean|gaus)curv|(fold|curv)ind|lgi)"
    r"|(ctx|wm)[-_.][lr]h[-_.]\S+",
    re.IGNORECASE,
)
# Names used up to versions 5.1, 5.3 and 6 respectively, and their current names.
LEGACY_NAMES = {
    r"^IntraCranialVol": "EstimatedTotalIntraCranialVol",
    r"CorticalWhiteMatterVol": "CerebralWhiteMatterVol",
    r"Thalamus.Proper": "Thalamus",
}


def is_volumetry_measure(name: str) -> bool:
    return bool(SEGMENT.fullmatch(normalise_header(name)) or PARCEL.fullmatch(name))


def is_identifier_header(header: str) -> bool:
    return bool(ASEG_HEADER.fullmatch(header) or APARC_HEADER.fullmatch(header))


def update_legacy_name(name: str) -> str:
    """Replace a name from an older FreeSurfer version with its current equivalent."""
    for legacy, current in LEGACY_NAMES.items():
        name = re.sub(rf"{legacy}(?![a-z])", current, name, flags=re.IGNORECASE)
    return name


def qualify_names(identifier_header: str, names: list[str]) -> list[str]:
    """Add the statistic or parcellation in `identifier_header` to each column's name."""
    # Up to version 6, a table of all segments has an empty Left-Thalamus beside the real one.
    superseded = {name.removesuffix("-Proper") for name in names if name.endswith("-Proper")}
    names = ["" if name in superseded else name for name in names]
    if (aseg := ASEG_HEADER.fullmatch(identifier_header)) and aseg[1].lower() != "volume":
        return [name and f"{name}_{aseg[1].lower()}" for name in names]
    if (aparc := APARC_HEADER.fullmatch(identifier_header)) and aparc[1].lower() != "aparc":
        return [f"{aparc[1]}_{name}" if re.match("[lr]h_", name) else name for name in names]
    return names
