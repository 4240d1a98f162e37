"""The faults that site-level checks detect, each with its likely cause and its fix."""

from enum import IntEnum

from pydantic import FiniteFloat

from lgmf_core.cohort.site_file import CheckName
from lgmf_core.features.layout import Layout
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.serialisation import Record


class FindingKind(IntEnum):
    """In order of priority: a fault can also cause the findings that follow it."""

    NO_SIGNAL = 0
    REGION_ORDER = 1
    ANATOMY_UNITS = 2
    HEMISPHERES = 3
    AGE_UNITS = 4
    INVERTED_LABELS = 5


DESCRIPTIONS: dict[FindingKind, tuple[CheckName, str]] = {
    FindingKind.NO_SIGNAL: (
        "connectivity",
        "its scans in {source} resemble neither each other nor the other sites'. The likely cause "
        "is noise in place of regional signals, or a region order that varies between files. "
        "Check the registration and the extraction.",
    ),
    FindingKind.REGION_ORDER: (
        "connectivity",
        "its connectivity in {source} is dissimilar to the other sites'. The likely cause is "
        "region order. Export the regions in the same order, with the same atlas.",
    ),
    FindingKind.ANATOMY_UNITS: (
        "anatomy",
        "its anatomy is on another scale: {feature} is {ratio:.2g} times the other sites' value. "
        "The likely cause is units, such as cm³ for mm³. Convert the columns.",
    ),
    FindingKind.HEMISPHERES: (
        "hemispheres",
        "its left-right asymmetry in {source} is the reverse of the other sites'. The likely "
        "cause is that left and right are swapped. Check the images' orientation and the columns.",
    ),
    FindingKind.AGE_UNITS: (
        "age",
        "its ages are {ratio:.2g} times the other sites'. The likely cause is ages in months. "
        "Give them in years.",
    ),
    FindingKind.INVERTED_LABELS: (
        "diagnosis",
        "its patients resemble the other sites' controls, and its controls their patients "
        "(z = {score:.1f}). The likely cause is inverted labels. Check the coding of the diagnosis "
        "in the participants table and in site.yaml, here and then at the largest other site.",
    ),
}
MAX_LOG_RATIO = 30


class SiteCheckError(LgmfError):
    """A site's data fails a check that `confirmed` in its site.yaml can turn off."""

    def __init__(self, site: str, description: str, check: CheckName) -> None:
        super().__init__(
            f"{site}: {description} If the data is correct, write `confirmed: [{check}]` in the "
            "site's site.yaml."
        )


class SiteFinding(Record):
    """One way in which a site differs from the others.

    Attributes:
        score: Non-zero, with a magnitude that ranks the sites. For units it is log₁₀ of the ratio.
        index: The anatomical feature for `ANATOMY_UNITS`, else the atlas. The index after the last
            atlas means anatomy.
    """

    site: str
    kind: FindingKind
    score: FiniteFloat
    index: int = 0

    def build_error(self, layout: Layout) -> SiteCheckError:
        check, template = DESCRIPTIONS[self.kind]
        description = template.format(
            source=dict(enumerate(layout.atlases)).get(self.index, "anatomy"),
            feature=dict(enumerate(layout.anatomy)).get(self.index),
            ratio=10 ** min(self.score, MAX_LOG_RATIO),
            score=self.score,
        )
        if len(layout.sites) == 2:
            description += " With two sites, the fault may be at either."
        return SiteCheckError(self.site, description, check)
