"""The WebAssembly folder gives the C library's bits, in node and in Chromium."""

import json
import shutil

import numpy as np
import pytest
import torch
from browser import CHROMIUM, in_chromium
from c_exports import NAMES, start
from helpers import cli, coded, quantized, tiny
from networks import every_operator
from PIL import Image

import lowvit
from lowvit import LowvitError
from lowvit.export.c.folder import write_folder

NEEDS_NODE = pytest.mark.skipif(not shutil.which("node"), reason="needs node")
NEEDS_CHROMIUM = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
PHOTO = np.random.default_rng(0).integers(0, 256, (300, 410, 4), np.uint8)
MODELS = {
    "coded": lambda: coded(5, tiny(embed_dim=72, patch_size=2, depth=1, num_heads=1), override="*.fc2=w3"),
    "8-bits": lambda: quantized(8, 8, tiny(embed_dim=21, num_heads=3)),
    "every-operator": every_operator,
}


def exported(model, folder):
    (expected,) = write_folder(model, model.card, folder, "wasm").photo(PHOTO).values()
    PHOTO.tofile(folder / "photo.rgba")
    return expected


def in_node(folder, script):
    start_of = 'import { load } from "./model.js"; import fs from "node:fs";'
    (folder / "use.js").write_text(f"{start_of} console.log(JSON.stringify(await (async () => {{ {script} }})()));")
    done = start(folder.parent, "node", folder / "use.js")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_commands_take_the_folder_and_its_code_is_small(quantized_run, data, tmp_path, capsys):
    for format in "wasm", "wasm", "c":
        cli("export --format", format, quantized_run, "--out", tmp_path / format)
    capsys.readouterr()
    for format in "wasm", "c":
        cli("eval --json", tmp_path / format, "--data", data)
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["top1"] == second["top1"]
    code = [path for path in (tmp_path / "wasm").iterdir() if path.name not in ("weights.bin", "card.json")]
    assert sum(path.stat().st_size for path in code) < 300_000
    with pytest.raises(LowvitError, match="holds an export with --format c"):
        cli("export --format wasm", quantized_run, "--out", tmp_path / "c")
    (tmp_path / "wasm/index.html").write_text("my page")
    with pytest.raises(LowvitError, match="html has no seal"):
        cli("export --format wasm", quantized_run, "--out", tmp_path / "wasm")


def test_the_missing_toolchain_is_named(quantized_run, tmp_path, monkeypatch):
    monkeypatch.setattr("lowvit.runtime.wasm.find_spec", lambda name: None)
    with pytest.raises(LowvitError, match="pip install ziglang"):
        cli("export --format wasm", quantized_run, "--out", tmp_path / "web")
    assert not (tmp_path / "web").exists()


@NEEDS_NODE
@pytest.mark.parametrize("kind", MODELS)
def test_node_gives_the_same_bits(kind, tmp_path):
    expected = exported(MODELS[kind](), folder := tmp_path / "a folder's #name")
    found = in_node(
        folder,
        """const model = await load(), data = fs.readFileSync(new URL("photo.rgba", import.meta.url));
        model.run({ data: data.subarray(0, 4), width: 1, height: 1 });
        const [output] = Object.values(model.run({ data, width: 410, height: 300 }));
        return { shape: output.shape, data: [...output.data] };""",
    )
    np.testing.assert_array_equal(np.float32(found["data"]).reshape(found["shape"]), expected)


@NEEDS_NODE
def test_bad_photos_and_weights_throw_their_cause(tmp_path):
    exported(quantized(model=tiny(seed=1)), tmp_path / "other")
    exported(quantized(), folder := tmp_path / "web")
    shutil.copy(folder / "weights.bin", tmp_path / "other")
    (shutil.copytree(folder, tmp_path / "cut") / "weights.bin").write_bytes(b"")
    messages = in_node(
        folder,
        """const model = await load();
        const calls = [() => model.run("cat.jpg"), () => load("../other"), () => load("../cut"),
          () => model.run({ data: new Uint8Array(12), width: 2, height: 2 })];
        return Promise.all(calls.map((call) => Promise.resolve().then(call).catch((error) => error.message)));""",
    )
    causes = "an ImageBitmap or an ImageData", "another model than card.json", "cut short", "16 bytes of RGBA"
    assert all(cause in message for cause, message in zip(causes, messages, strict=True)), messages


@NEEDS_CHROMIUM
def test_chromium_gives_the_same_bits_with_both_sets_of_kernels(tmp_path):
    expected = {kind: exported(make(), tmp_path / kind).ravel().tolist() for kind, make in MODELS.items()}
    found = in_chromium(
        tmp_path,
        """const { load } = await import("/coded/model.js"), found = {};
        const bytes = await (await fetch("/coded/photo.rgba")).arrayBuffer();
        const photo = new ImageData(new Uint8ClampedArray(bytes), 410, 300);
        for (const validate of [WebAssembly.validate, () => false]) {
          WebAssembly.validate = validate;
          for (const kind of KINDS) {
            const model = await load(kind);
            (found[model.kernels] ??= {})[kind] = [...Object.values(model.run(photo))[0].data];
          }
        }
        return found;""".replace("KINDS", str(list(MODELS))),
    )
    assert "portable" in found and all(each == expected for each in found.values())
    assert "wasm-relaxed" in found or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512")


@NEEDS_CHROMIUM
def test_the_page_shows_a_dropped_photos_classes_as_text(tmp_path):
    names = (*NAMES[:2], "<img src=x onerror=\"document.title='ran'\"></script>")
    exported(quantized(model=tiny(classes=names)), tmp_path)
    exif = Image.Exif()
    exif[0x112] = 6
    Image.fromarray(PHOTO[..., :3]).save(tmp_path / "photo.png", exif=exif)
    found = in_chromium(
        tmp_path,
        """const frame = Object.assign(document.createElement("iframe"), { src: "index.html" });
        document.body.append(frame);
        const status = () => frame.contentDocument.querySelector("[role=status]")?.textContent ?? "";
        const until = async (words) => {
          while (!status().includes(words)) await new Promise((go) => setTimeout(go, 20));
        };
        const drop = (content, name) => {
          const dataTransfer = new DataTransfer();
          dataTransfer.items.add(new File([content], name));
          frame.contentWindow.dispatchEvent(new DragEvent("drop", { dataTransfer }));
        };
        await until("Ready");
        drop("words", "<b>notes.txt");
        await until("cannot read <b>notes.txt");
        drop(await (await fetch("photo.png")).blob(), "photo.png");
        await until(" ms ");
        const table = frame.contentDocument.querySelector("table");
        const rows = [...table.rows].map((row) => [...row.cells].map((cell) => cell.textContent));
        return { rows, tags: table.querySelectorAll("td *").length };""",
    )
    logits = lowvit.load(tmp_path).compiled.photo(np.rot90(PHOTO[..., :3], -1))["logits"]
    shares = sorted(zip(torch.from_numpy(logits).softmax(0).tolist(), names, strict=True), reverse=True)
    assert found == {"rows": [[f"{share:.1%}", name] for share, name in shares], "tags": 0}
