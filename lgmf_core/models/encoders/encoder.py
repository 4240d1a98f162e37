"""The base class of scan encoders, and their registry."""

import difflib
import functools
import importlib
import pkgutil
from importlib.metadata import entry_points
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lgmf_core.models.edge_readout import EdgeChannel
from lgmf_core.models.inputs import Scans, Windowing
from lgmf_core.study import Model
from lgmf_core.support.errors import LgmfError

REGION_WIDTH = 8
ENTRY_POINT_GROUP = "lgmf.encoders"
_registry: dict[str, type[Encoder]] = {}


class ScanEncoding(NamedTuple):
    """An encoder's whole output."""

    regions: Tensor  # [B, R, REGION_WIDTH]
    edge_features: Tensor | None = None  # [B, channel, pair], with unit mean square


class Encoder(nn.Module):
    """Embeds each scan independently: `forward(scans)` returns [B, R, REGION_WIDTH].

    `class Mine(Encoder, name="mine")` registers a subclass.

    Args:
        mean_connectivity: The global mean connectivity, [R, R].
        settings: The study's `model` section.

    Attributes:
        windowing: How time series are cut, for an encoder that reads `scans.windows`.
        edge_channels: The channels of the edge features, if `encode_scans` returns any.
        learns_adjacency: Whether `compute_adjacency` is implemented.
        explained_through_windows: Whether attributions include the gradient through the windows.
    """

    windowing: ClassVar[Windowing | None] = None
    edge_channels: tuple[EdgeChannel, ...] = ()
    learns_adjacency: ClassVar[bool] = False
    explained_through_windows = True

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            _registry[name] = cls

    def __init__(self, mean_connectivity: Tensor, settings: Model) -> None:
        super().__init__()

    @classmethod
    def preprocess_windows(cls, windows: Tensor) -> Tensor:
        """Return what `scans.windows` holds. It runs once for each scan, not in every round."""
        return windows

    def encode_scans(self, scans: Scans) -> ScanEncoding:
        """Return the region embeddings and, if there are `edge_channels`, the edge features."""
        return ScanEncoding(self(scans))

    def compute_adjacency(self, scans: Scans) -> Tensor:
        """Return the learned adjacency [B, R, R], if the encoder `learns_adjacency`."""
        raise NotImplementedError


@functools.cache
def list_built_in_encoders() -> frozenset[str]:
    """Import this package's modules, and return the names that they register."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    prefix = f"{__package__}."
    return frozenset(name for name, cls in _registry.items() if cls.__module__.startswith(prefix))


def load_encoder(name: str) -> type[Encoder]:
    """Return the encoder class of that name. Only locally installed code can be loaded."""
    list_built_in_encoders()
    if name not in _registry:
        installed = entry_points(group=ENTRY_POINT_GROUP)
        if name not in installed.names:
            known_names = [*_registry, *installed.names, "lgmf", "linear"]
            [closest_name] = difflib.get_close_matches(name.lower(), known_names, n=1, cutoff=0)
            raise LgmfError(
                f"No model or encoder named {name!r} is installed here. Did you mean "
                f"{closest_name!r}? If not, install the package that provides it."
            )
        _registry[name] = installed[name].load()
    return _registry[name]


@torch.no_grad()
def validate_encoder(encoder_type: type[Encoder], settings: Model, node_count: int = 12) -> None:
    """Raise LgmfError if the output has the wrong shape, is random or depends on the batch."""
    window_count, point_count, _ = encoder_type.windowing or (0, 0, 0)
    with torch.random.fork_rng(devices=[]):
        scans = Scans(
            torch.randn(3, node_count, node_count),
            torch.randn(3, window_count, point_count, node_count),
        )
        scans = scans._replace(windows=encoder_type.preprocess_windows(scans.windows))
        encoder = encoder_type(scans.connectivity.mean(0), settings)
        batched, single = encoder(scans), encoder(Scans(*(tensor[:1] for tensor in scans)))
    if batched.shape != (3, node_count, REGION_WIDTH):
        raise LgmfError(
            f"{encoder_type.__name__} returns the shape {tuple(batched.shape)}. "
            f"Return [subject, region, {REGION_WIDTH}]."
        )
    if not torch.allclose(batched[:1], single, rtol=1e-3, atol=1e-3):
        raise LgmfError(
            f"{encoder_type.__name__} embeds a scan differently beside other scans. "
            "Remove BatchNorm, dropout and anything else that is random or mixes subjects."
        )
