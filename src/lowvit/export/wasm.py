"""The code of a WebAssembly export. Its weights and its card are those of a C export."""

import json

from lowvit import seals
from lowvit.runtime import wasm
from lowvit.runtime.building import WEB


def _with_blank_seal(module: bytes) -> bytes:
    """In a custom section, which engines skip."""
    name = seals.BLANK.encode()
    return module + bytes([0, len(name) + 1, len(name)]) + name


def web_files(*_: object) -> dict[str, bytes]:
    """The same for every model."""
    return {
        **{name: _with_blank_seal(wasm.module(name)) for name in wasm.MODULES},
        **{name: f"// {seals.BLANK}\n".encode() + (WEB / name).read_bytes() for name in ("model.js", "model.d.ts")},
        "index.html": f"<!-- {seals.BLANK} -->\n".encode() + (WEB / "index.html").read_bytes(),
        "package.json": json.dumps({"seal": seals.BLANK, "private": True, "type": "module"}, indent=1).encode(),
    }
