"""Coded weights come back exactly, from files of the size that their entropy says."""

import ctypes
import subprocess

import numpy as np
import pytest
import torch
from c_exports import build, export_c, start
from helpers import coded, images, quantized, tiny
from hypothesis import given
from hypothesis import strategies as st

import lowvit
from lowvit import LowvitError
from lowvit.calibration.bits.int8 import Int8
from lowvit.checkpoint.container import ModelFile, write_file
from lowvit.export import coding
from lowvit.export.sizes import file_bytes
from lowvit.quant.entropy import BitCount, as_codes
from lowvit.quant.layers import quantized_weights
from lowvit.runtime.model import pointer


@pytest.fixture(scope="module")
def model():
    return coded(4, tiny(embed_dim=96, patch_size=2, depth=1)).eval()


@given(st.integers(1, 9000), st.sampled_from([0, 0.2, 3, 40, 1000]), st.integers(1, 48), st.integers(0, 99))
def test_any_codes_come_back(count, spread, tables, seed):
    rng = np.random.default_rng(seed)
    codes = (spread * rng.standard_t(3, count)).round().clip(-128, 127).astype(np.int8)
    which = rng.integers(tables, size=count, dtype=np.uint8)
    found = coding.encode(codes, which)
    np.testing.assert_array_equal(coding.decode(found.tables, found.stream, which), codes)


def test_a_packed_file_holds_its_codes_in_their_entropy(model, tmp_path):
    lowvit.save(model, tmp_path / "m", packed=True)
    stored, back = ModelFile.read(tmp_path / "m").tensors, lowvit.load(tmp_path / "m")
    size = sum(len(tensor) for key, tensor in stored.items() if key.endswith((".stream", ".tables")))
    ideal = BitCount(layer for layer, _ in quantized_weights(model).values()).total / 8
    assert ideal < size < 1.01 * ideal + model.pos_embed.numel()
    assert "pos_embed" not in stored and torch.equal(back.pos_embed, model.pos_embed)
    torch.testing.assert_close(back(images(4)), model(images(4)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("key", ["coded.stream", "coded.frequencies", "head.weight.tables"])
@pytest.mark.parametrize("change", [lambda t: t[:-2], lambda t: t[:0], lambda t: t.flip(0) + 60])
def test_a_forged_stream_is_refused(model, tmp_path, key, change):
    lowvit.save(model, tmp_path / "m", packed=True)
    file = ModelFile.read(tmp_path / "m")
    write_file(tmp_path / "forged", file.header, file.tensors | {key: change(file.tensors[key])})
    with pytest.raises(LowvitError, match="is damaged"):
        lowvit.load(tmp_path / "forged")


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_an_onnx_file_holds_a_large_weight_at_any_width(bits, tmp_path):
    wide, narrow = (
        quantized(8, 8, tiny(embed_dim=99, num_heads=1, depth=1), override=f"*.fc1=w{b}") for b in (8, bits)
    )
    lowvit.export_onnx(narrow, tmp_path / "m.onnx")  # which checks each layer's output, and its integer kernel
    saved = file_bytes(wide, "onnx") - (tmp_path / "m.onnx").stat().st_size
    assert saved == pytest.approx(narrow.blocks[0].mlp.fc1.weight.numel() * (8 - bits) / 8, abs=3500)


def test_only_floats_that_are_whole_steps_become_codes():
    rng = np.random.default_rng(0)
    values = (rng.integers(-100, 100, (64, 64)) * 2.0 ** rng.integers(-9, 3, (64, 1))).astype(np.float32)
    codes, steps = as_codes(values)
    np.testing.assert_array_equal(codes * steps[:, None], values)
    values[3, 3] += 1e-3
    assert as_codes(values) is None


def test_a_c_model_is_as_small_as_a_packed_one_and_takes_less_memory_than_int8(model, tmp_path):
    network = export_c(model, tmp_path).network
    assert network.weights_bytes < 1.1 * file_bytes(model, "packed")
    assert network.weights_bytes < network.room_bytes < 0.9 * Int8(tiny(embed_dim=96, patch_size=2, depth=1)).bytes


def test_coded_weights_need_a_room_of_their_own(model, tmp_path):
    first, other = export_c(model, tmp_path / "a"), export_c(coded(3), tmp_path / "b")
    content = np.fromfile(tmp_path / "b/weights.bin", np.uint8)
    for room, words in (None, b"room_bytes"), (first.network.room, b"another model"):
        other.network.room = room
        given = ctypes.byref(other.network), pointer(content), ctypes.c_size_t(len(content))
        assert words in other.library.lowvit_message(other.library.lowvit_open(other.handle, *given, None))


OPENED_AT_ONCE = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include "model.h"
static uint32_t file[1 << 16];
static size_t size;
static void *classify(void *outputs) {
  static const uint8_t pixels[MODEL_HEIGHT * MODEL_WIDTH * 3];
  lowvit_model model;
  size_t bytes = lowvit_workspace_bytes(&model_network, 1);
  void *workspace = malloc(bytes);
  if (lowvit_open(&model, &model_network, file, size, NULL) ||
      lowvit_run_rgb(&model, pixels, outputs, workspace, bytes, 1))
    abort();
  free(workspace);
  return NULL;
}
int main(void) {
  static float outputs[8][MODEL_OUTPUT_FLOATS];
  pthread_t threads[8];
  size = fread(file, 1, sizeof file, stdin);
  for (int i = 0; i < 8; i++)
    pthread_create(threads + i, NULL, classify, outputs[i]);
  for (int i = 0; i < 8; i++)
    pthread_join(threads[i], NULL);
  return !fwrite(outputs, sizeof outputs, 1, stdout);
}
"""


def test_threads_may_open_one_model_at_once(model, tmp_path, shared):
    expected = export_c(model, tmp_path)(np.zeros((16, 16, 3), np.uint8))["logits"]
    build("sanitized", tmp_path, shared)
    (tmp_path / "main.c").write_text(OPENED_AT_ONCE)
    objects = [*tmp_path.glob("runtime/**/*.o"), "model.o"]
    assert not start(tmp_path, "cc", "-fsanitize=address,undefined", "main.c", *objects, "-lm", "-pthread").stderr
    done = subprocess.run(tmp_path / "a.out", input=(tmp_path / "weights.bin").read_bytes(), capture_output=True)
    np.testing.assert_array_equal(np.frombuffer(done.stdout, np.float32), np.tile(expected, 8))
