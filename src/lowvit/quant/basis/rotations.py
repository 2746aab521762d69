"""The bases that calibration turns residual streams to, and the marks on the modules where those begin and end."""

import functools
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor, nn

from lowvit.errors import LowvitError

_MARK, _READERS = "boundary_by_lowvit", "readers_by_lowvit"
_Width = Annotated[int, Meta(ge=2, le=2**14)]


def orthogonal(size: int, generator: torch.Generator) -> Tensor:
    q, r = torch.linalg.qr(torch.randn(size, size, generator=generator, dtype=torch.float64))
    return q * r.diagonal().sign()


def mean_keeping_rotation(seed: int, widths: tuple[int, ...]) -> Tensor:
    """The last of a series. It fixes the all-ones vector, and so commutes with a LayerNorm without its affine."""
    generator, size = torch.Generator().manual_seed(seed), widths[-1]
    for earlier in widths[:-1]:
        torch.randn(earlier - 1, earlier - 1, generator=generator, dtype=torch.float64)
    ones = torch.ones(size, 1, dtype=torch.float64)
    rest = torch.linalg.qr(ones, mode="complete").Q[:, 1:]
    return ones @ ones.T / size + rest @ orthogonal(size - 1, generator) @ rest.T


@dataclass(frozen=True)
class Basis:
    """A vector ``x`` of the float model is ``(x - shift) / scale @ rotation`` here."""

    seed: Annotated[int, Meta(ge=0)]
    widths: Annotated[tuple[_Width, ...], Meta(min_length=1, max_length=256)]
    corner: tuple[float, float]  # of the rotation, which is drawn again and not stored
    scale: tuple[float, ...] = ()  # this and the shift are those of a norm outside the blocks
    shift: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if len(self.scale) != len(self.shift) or len(self.scale) not in (0, self.widths[-1]) or 0 in self.scale:
            raise ValueError("the scale and the shift of a basis do not fit it")

    def converted(self, x: Tensor, to_float: bool, axis: int) -> Tensor:
        """Along ``axis``, which may hold several vectors side by side."""
        rotation, scale, shift = _tensors(self, x.device)
        with torch.autocast(x.device.type, enabled=False):
            vectors = x.movedim(axis, -1).unflatten(-1, (-1, len(rotation))).float()
            vectors = vectors @ rotation.T * scale + shift if to_float else (vectors - shift) / scale @ rotation
        return vectors.flatten(-2).movedim(-1, axis).to(x.dtype)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _tensors(basis: Basis, device: torch.device) -> tuple[Tensor, ...]:
    rotation = mean_keeping_rotation(basis.seed, basis.widths)
    if not torch.allclose(rotation[0, :2], torch.tensor(basis.corner).double(), atol=1e-5):
        raise LowvitError("This torch draws other random numbers than the one that made the model. Use that release.")
    parts = rotation, basis.scale or 1, basis.shift or 0
    return tuple(torch.as_tensor(part, dtype=torch.float32).to(device) for part in parts)


@dataclass(frozen=True)
class Boundary:
    """The bases of a module's input, of its output, and of its own tensors by name. None is the float model's."""

    reads: Basis | None = None
    writes: Basis | None = None
    tensors: dict[str, Basis] = field(default_factory=dict)


def boundary_of(module: nn.Module) -> Boundary | None:
    return vars(module).get(_MARK)


def mark(module: nn.Module, **bases: Any) -> None:
    vars(module)[_MARK] = replace(boundary_of(module) or Boundary(), **bases)


def expect_readers(model: nn.Module, names: list[str]) -> None:
    """Note the layers that have taken over the scale and the shift of a norm."""
    vars(model)[_READERS] = [*vars(model).get(_READERS, []), *names]


def has_its_readers(model: nn.Module) -> bool:
    """Not if the user has put in a head of their own, which needs the float model's features."""
    try:
        return all(boundary_of(model.get_submodule(name)) for name in vars(model).get(_READERS, []))
    except AttributeError:
        return False


@dataclass(frozen=True)
class _StoredBoundary:
    reads: int | None = None  # each is a place in the list of bases
    writes: int | None = None
    tensors: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Rotations:
    """All marks of a model, as its file holds them."""

    bases: list[Basis] = field(default_factory=list)
    modules: dict[str, _StoredBoundary] = field(default_factory=dict)
    readers: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v not in (None, (), [], {})})

    def mark(self, model: nn.Module) -> None:
        bases: dict[Any, Any] = {None: None, **dict(enumerate(self.bases))}
        for name, stored in self.modules.items():
            tensors = {key: bases[place] for key, place in stored.tensors.items()}
            mark(model.get_submodule(name), reads=bases[stored.reads], writes=bases[stored.writes], tensors=tensors)
        if self.readers:
            vars(model)[_READERS] = list(self.readers)


def rotations_of(model: nn.Module) -> Rotations:
    places: dict[Basis, int] = {}

    def place(basis: Basis | None) -> Any:
        return basis and places.setdefault(basis, len(places))

    modules = {
        name: _StoredBoundary(place(b.reads), place(b.writes), {key: place(own) for key, own in b.tensors.items()})
        for name, module in model.named_modules()
        if (b := boundary_of(module))
    }
    return Rotations(list(places), modules, vars(model).get(_READERS, []))
