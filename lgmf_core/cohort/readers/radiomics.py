"""Radiomics tables of PyRadiomics and `lgmf-client extract`, with image_family_measure columns."""

import re

IMAGE_TYPE = r"(original|log[-.]sigma|wavelet|square|logarithm|exponential|gradient|lbp)[^\s_]*_"
FAMILY = "firstorder|shape(2D)?|glcm|glrlm|glszm|gldzm|gldm|ngldm|ngtdm|histogram"
MEASURE = re.compile(rf"(\S+_)?{IMAGE_TYPE}({FAMILY})_\S+", re.IGNORECASE)
METADATA_COLUMN = re.compile(r"(\S+_)?diagnostics_.*|image|mask|label|reader", re.IGNORECASE)
TISSUE_PATTERNS = {
    "gm": r"gmv?|gr[ae]y(matter)?|m?wc1|mwp1",
    "wm": r"wmv?|white(matter)?|m?wc2|mwp2",
}


def is_volumetry_measure(name: str) -> bool:
    return bool(MEASURE.fullmatch(name))


def qualify_names(table_name: str, names: list[str]) -> list[str]:
    """Prefix features with the tissue in `table_name`, and replace metadata columns with ""."""
    names = ["" if METADATA_COLUMN.fullmatch(name) else name for name in names]
    tokens = re.findall(r"[a-z\d]+", table_name.lower())
    tissues = [
        tissue
        for tissue, pattern in TISSUE_PATTERNS.items()
        if any(re.fullmatch(pattern, token) for token in tokens)
    ]
    if len(tissues) == 1:
        return [f"{tissues[0]}_{name}" if re.match(IMAGE_TYPE, name) else name for name in names]
    return names
