"""Build the runtime for WebAssembly, with the C compiler in Zig's Python package."""

import sys
from importlib import metadata
from importlib.util import find_spec

from lowvit.errors import LowvitError
from lowvit.runtime.building import WEB, cached, library_sources, run_in, sources_in

# An engine refuses a whole module for one instruction that it lacks, so each set of kernels has its own.
MODULES = {"lowvit.wasm": ("portable", []), "lowvit-relaxed.wasm": ("wasm_relaxed", ["-mrelaxed-simd"])}
_FLAGS = [
    *"-target wasm32-freestanding -nostdlib -Ilibc -Wl,--no-entry,-z,stack-size=131072".split(),
    *"-mcpu=mvp -msimd128 -mbulk-memory -msign-ext -mnontrapping-fptoint".split(),
    *"-O2 -s -std=c11 -Wall -Wextra -ffp-contract=off -fno-math-errno -DLOWVIT_NO_THREADS".split(),
]
_FIX = "Run `pip install ziglang`."


def check_toolchain() -> None:
    if not find_spec("ziglang"):
        raise LowvitError(f"A WebAssembly export needs Zig's compiler. {_FIX}")


def module(name: str) -> bytes:
    check_toolchain()
    (kernels, own), sources = MODULES[name], library_sources() | sources_in(WEB)
    compiled = [path for path in sources if path.endswith(".c") and not path.startswith("runtime/kernels/")]
    words = ["cc", *_FLAGS, *own, *compiled, f"runtime/kernels/{kernels}.c", "-o", name]
    tools, command = (metadata.version("ziglang"), words), [sys.executable, "-m", "ziglang", *words]
    return cached(sources, name, tools, lambda folder: run_in(folder, command, _FIX)).read_bytes()
