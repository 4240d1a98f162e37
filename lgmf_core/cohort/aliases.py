"""Aliases of the column headers and labels that cohorts commonly use.

Numeric codes are deliberately absent: 1 means "patient" in one cohort and "control" in another.
"""

import re
import unicodedata

# Each column's accepted headers after `normalise_header`, in order of priority.
COLUMN_ALIASES = {
    "participant_id": (
        *("participantid", "subjectid", "subid", "subjid", "participant", "subject", "subj"),
        *("sub", "patientid", "fileid", "recordid", "srcsubjectid", "id", "studyid"),
    ),
    "diagnosis": ("diagnosis", "dx", "dxgroup", "group", "diag"),
    "age": ("age", "ageyears", "ageyrs", "ageinyears", "ageatscan", "agerange", "age5yearbins"),
    "sex": ("sex", "gender"),
    "education": ("education", "educationyears", "yearsofeducation", "edu", "eduyears"),
    "fold": ("fold",),
    "scanner": (
        *("scanner", "scannerid", "scannerserialnumber", "deviceserialnumber", "scannerserial"),
        *("mriinfodeviceserialnumber", "serialnumber", "scannernumber", "scannerno", "mriscanner"),
        *("scannername", "stationname", "scannermodel", "scannertype", "manufacturersmodelname"),
        "manufacturermodelname",
    ),
    "mean_fd": (
        *("meanfd", "funcmeanfd", "fdmean", "meanframewisedisplacement", "framewisedisplacement"),
        *("meanfdmm", "meanfdpower"),
    ),
    "repetition_time": ("repetitiontime",),
    "site": ("site", "siteid", "centre", "center"),
}

DIAGNOSIS_ALIASES = dict.fromkeys(
    (
        *("patient", "patients", "case", "cases", "mdd", "depr", "depressed", "depression"),
        *("majordepression", "majordepressivedisorder"),
    ),
    "patient",
) | dict.fromkeys(
    (
        *("control", "controls", "hc", "nc", "ctrl", "ctl", "healthy"),
        *("healthycontrol", "healthycontrols", "normalcontrol", "neverdepressed", "nondepressed"),
    ),
    "control",
)

SEX_ALIASES: dict[str, str | None] = {
    **dict.fromkeys(("m", "male", "man"), "male"),
    **dict.fromkeys(("f", "female", "woman"), "female"),
    **dict.fromkeys(("o", "other", "u", "unknown")),
}

MISSING_VALUE_TOKENS = frozenset(
    {"", "n/a", "na", "#n/a", "nan", "null", "[]", "-", ".", "-999", "-999.0", "-9999", "-9999.0"}
)

# Valid region counts by the atlas names that pipelines use. AAL often omits the cerebellum.
ATLAS_REGION_COUNTS = {
    "aal": (116, 90),
    "cc200": (200,),
    "cc400": (392,),
    "dosenbach160": (160, 161),
    "ez": (116,),
    "ho": (112, 111),
    "tt": (97,),
}


def normalise_header(header: str) -> str:
    """Case-fold `header` and remove its whitespace and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", header).casefold())


def normalise_label(label: str) -> str:
    """Case-fold `label` and remove separators. Signs are kept (-1, MDD+), and 1.0 becomes 1."""
    label = re.sub(r"(?<=\d)[.,]0+$", "", unicodedata.normalize("NFKC", label).casefold())
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "", label)
