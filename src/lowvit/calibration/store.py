"""Where a calibration keeps what it has finished, so that it can continue after a stop."""

from typing import Any, Protocol


class BlockStore(Protocol):
    def read(self, name: str) -> dict[str, Any] | None: ...
    def write(self, name: str, block: dict[str, Any]) -> None: ...
