"""The library's own tests in C, the fuzzer, and its build by CMake."""

import re
import shutil
from pathlib import Path

import pytest
from c_exports import SANITIZED, build, export_c, start, with_preprocessing
from helpers import coded, quantized, tiny
from networks import every_operator

from lowvit.runtime.building import LIBRARY

HERE = Path(__file__).parent
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-I.", "-pthread"]


def linked(folder, shared, *sources):
    build("sanitized", folder, shared)
    flags = [*STRICT, *SANITIZED.removeprefix("CFLAGS=").split()]
    assert not start(folder, "cc", *flags, *sources, *folder.glob("runtime/**/*.o"), "-lm").stderr
    return "./a.out"


def test_the_pool_has_no_races(tmp_path):
    export_c(quantized(), tmp_path)
    assert not start(tmp_path, "cc", *STRICT, "-fsanitize=thread", HERE / "pool_test.c", "runtime/pool.c").stderr
    done = start(tmp_path, "./a.out")
    assert (done.stdout, done.stderr) == ("passed\n", "")


@pytest.mark.parametrize(("mode", "crop_pct"), [("center", 0.9), ("squash", 1), ("center", 1.4)])
def test_a_photo_may_lie_in_memory_in_any_way(mode, crop_pct, tmp_path, shared):
    how = {"crop_mode": mode, "crop_pct": crop_pct, "interpolation": "bicubic"}
    export_c(with_preprocessing(quantized(), **how), tmp_path)
    done = start(tmp_path, linked(tmp_path, shared, HERE / "photo_test.c", "model.c"), "weights.bin")
    assert (done.stdout, done.stderr) == ("passed\n", "")


FUZZED = {
    "vit": lambda: quantized(4, 8, tiny(embed_dim=24, depth=1), calib="quick", mix=True, input_steps="token"),
    "coded": lambda: coded(4, tiny(embed_dim=64, patch_size=2, depth=1, mlp_ratio=0.5)),
    "swin": lambda: quantized(3, 3, tiny("swin_tiny_patch4_window7_224", side=12)),
    "every-operator": every_operator,
}


@pytest.mark.parametrize("kind", FUZZED)
def test_no_file_that_is_accepted_trips_the_sanitizers(kind, tmp_path, shared):
    export_c(FUZZED[kind](), tmp_path)
    done = start(tmp_path, linked(tmp_path, shared, HERE / "fuzz_reader.c"), "weights.bin", 1500, 0)
    assert done.returncode == 0, done.stderr
    refused, ran = map(int, done.stdout.split())
    assert refused > 300 and ran > 300


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_a_cmake_project_adds_the_folder(tmp_path):
    export_c(quantized(), tmp_path / "first")
    export_c(quantized(model=tiny(seed=1)), tmp_path / "second")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(app C)\nadd_subdirectory(first)\n"
        "set(LOWVIT_MODEL other)\nadd_subdirectory(second)\n"
        f'add_executable(app "{HERE}/photo_test.c")\ntarget_link_libraries(app PRIVATE other)\n'
    )
    for words in ["-S", ".", "-B", "build"], ["--build", "build", "-j", "2"]:
        done = start(tmp_path, "cmake", *words)
        assert done.returncode == 0 and not done.stderr, done.stderr
    assert start(tmp_path, "build/app", "second/weights.bin").stdout == "passed\n"


def test_headers_include_only_from_the_folders_below():
    layers = ["simd", "common", "operators", "kernels"]
    for place, layer in enumerate(layers):
        for path in (LIBRARY / layer).iterdir():
            assert set(re.findall(r'#include "\.\./(\w+)/', path.read_text())) <= set(layers[:place]), path
