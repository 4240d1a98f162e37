"""The feature blocks that every site of a study supplies, and their order."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from lgmf_core.regions.atlas import Atlas
from lgmf_core.support.serialisation import Record

type BlockKind = Literal["edges", "amplitude", "smoothness", "anatomy"]


class FeatureBlock(NamedTuple):
    """A group of `size` features that are harmonised together. Anatomy has no `atlas`."""

    kind: BlockKind
    atlas: str | None
    size: int

    @property
    def name(self) -> str:
        return f"{self.atlas}/{self.kind}" if self.atlas else self.kind


class Layout(Record):
    """A study's sites and features.

    Attributes:
        anatomy: The names of the anatomical features.
        has_regional_features: Whether each atlas has amplitude and smoothness blocks.
    """

    sites: tuple[str, ...]
    atlases: dict[str, Atlas]
    anatomy: tuple[str, ...]
    has_regional_features: Annotated[bool, Field(alias="regional")]

    @property
    def blocks(self) -> list[FeatureBlock]:
        blocks = []
        for name, atlas in self.atlases.items():
            blocks.append(
                FeatureBlock("edges", name, atlas.region_count * (atlas.region_count - 1) // 2)
            )
            if self.has_regional_features:
                blocks.append(FeatureBlock("amplitude", name, atlas.region_count))
                blocks.append(FeatureBlock("smoothness", name, atlas.region_count))
        if self.anatomy:
            blocks.append(FeatureBlock("anatomy", None, len(self.anatomy)))
        return blocks

    @property
    def modalities(self) -> list[str]:
        """The names of LGMF-GNN's subject graphs, in order."""
        return [*self.atlases, *(["anatomy"] if self.anatomy else []), "demographics"]
