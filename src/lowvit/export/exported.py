"""What exports that can only be run have in common."""

from pathlib import Path

from torch import Tensor, nn

from lowvit.errors import LowvitError


def failed(reason: str) -> LowvitError:
    return LowvitError(f"The export failed its check, and no file was written: {reason}. Please report this.")


def tolerance(expected: Tensor) -> Tensor:
    """A thousandth of the largest value."""
    return 1e-3 * expected.float().abs().max() + 1e-6


def is_close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and bool(
        (actual.float() - expected.float()).abs().max() <= tolerance(expected)
    )


def is_rightly_rounded(codes: Tensor, unrounded: Tensor) -> bool:
    """A value about halfway between two codes may go to either."""
    return bool((codes - unrounded).abs().max() < 0.55)


class ExportedModel(nn.Module):
    KIND: str

    def __init__(self, path: Path) -> None:
        """``path`` is the file that holds its weights."""
        super().__init__()
        self.path = path

    def named_outputs(self, images: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor | dict[str, Tensor]:
        found = self.named_outputs(images)
        return found.popitem()[1] if len(found) == 1 else found
