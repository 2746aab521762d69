"""Run what the docs tell users to type, with tiny stand-ins for their model and photos."""

import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from families import MLP, SIDE, TEXT, save_family, shaken
from helpers import CLASSES, cli, images, quantized, summary, tiny, weights
from PIL import Image
from safetensors.numpy import load_file

import lowvit
from lowvit.analysis.size import megabytes
from lowvit.cli import demo_gains
from lowvit.cli.commands import demo
from lowvit.cli.main import run
from lowvit.data.decode import decode
from lowvit.export.exporters import EXPORTERS
from lowvit.models.folders.huggingface import VISION_TOWERS
from lowvit.models.pixels import centre
from lowvit.tasks.table import TASKS

ROOT = Path(__file__).parents[2]
WITH_RUN = ["docs/export.md", "docs/c.md"]
PAGES = ["README.md", "docs/quantize.md", "docs/models.md", "docs/training.md", "docs/python.md", *WITH_RUN]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_snippets_run(page, tmp_path, monkeypatch, data, model_file, quantized_run, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data, "photos")
    shutil.copy(data / "val/red/2.png", "cat.jpg")
    if page in WITH_RUN:
        shutil.copytree(quantized_run, "run")
    torch.save(weights(model_file), "best.pth")
    Path("classes.txt").write_text("\n".join(CLASSES))
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("lowvit ")]
    lowvit.save(tiny(classes=()), "tiny-encoder")
    stand_ins = {"google": model_file, "microsoft": model_file, "facebook": "tiny-encoder"}
    for command in commands:
        command += ["--calib-images", "8"] * ("--wbits" in command)
        if "--epochs" in command[:-1] and command[place := command.index("--epochs") + 1] != "0":
            command[place] = "1"
        run([str(stand_ins.get(word.partition("/")[0], word)) for word in command])
    assert capsys.readouterr().out or page == "docs/python.md"
    monkeypatch.setattr(lowvit, "compile", lambda model: model)  # tested on its own
    names = {"batches": [images()]}
    for snippet in blocks(page, "python"):
        exec(snippet.replace("google/vit-base-patch16-224", str(model_file)), names)
    if page == "docs/python.md":
        assert float(capsys.readouterr().out) > 90
        assert names["quantize_and_train"](tiny(), [(images(), None)] * 2, 3, 2)["regulariser"] > 0
    if page == "docs/export.md":
        assert capsys.readouterr().out.strip() == "red"
        rng, view = np.random.default_rng(0), replace(tiny().card.preprocessing, crop_pct=1.15)
        lowvit.export_onnx(quantized(), "model.onnx", crop_pct=view.crop_pct)
        for pixels in rng.integers(0, 2**16, (20, 31), np.uint16), rng.integers(0, 256, (31, 20, 4), np.uint8):
            Image.fromarray(pixels).save("cat.jpg", "PNG")
            exec(snippet, names)
            assert abs(names["pixels"] - centre(decode("cat.jpg"), view).astype(int)).max() <= 1
        model = quantized()
        model.card = replace(model.card, preprocessing=replace(model.card.preprocessing, crop_mode="pad", is_bgr=True))
        lowvit.export_onnx(model, "model.onnx")
        exec(snippet, names)
        assert abs(names["x"] - lowvit.transform(model)("cat.jpg").numpy()).max() < 0.02


def test_the_ways_to_check_a_model(tmp_path, monkeypatch, data, quantized_run, model_file, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data, "photos")
    shutil.copytree(quantized_run, "run")
    shutil.copy(data / "val/red/2.png", "cat.jpg")
    save_family("dinov2", tmp_path / "dinov2-small")
    commands = "".join(blocks("docs/check.md", "sh")).replace("google/vit-base-patch16-224", str(model_file))
    for line in commands.replace("facebook/", "").splitlines():
        run(shlex.split(line)[1:])
    capsys.readouterr()
    exec(*blocks("docs/check.md", "python"), {})
    assert capsys.readouterr().out.startswith("['val/red/2.png'")


def test_the_c_that_decodes_boxes(tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    shutil.copy(data / "val/red/2.png", "cat.jpg")
    detector = save_family("detr", tmp_path / "detr")
    detector.class_labels_classifier.bias.data[1] += 4
    detector.save_pretrained("detr")
    cli("quantize detr --wbits 8 --out run --data", data)
    cli("export run --format c --out detector-c")
    main = "static float x[MODEL_OUTPUT_FLOATS];"
    main += "int main(void) { print_boxes(x, 24, 20 * !!fread(x, 4, sizeof x / 4, stdin)); }"
    Path("boxes.c").write_text("".join([blocks("docs/c.md", "c")[1], main]))
    subprocess.run("cc -Wall -Wextra -Werror -Idetector-c boxes.c detector-c/model.c -lm".split(), check=True)
    model = lowvit.load("detector-c")
    floats = torch.cat([x.flatten() for x in model(lowvit.transform(model)("cat.jpg")[None]).values()])
    printed = subprocess.check_output("./a.out", input=floats.numpy().tobytes()).decode().splitlines()
    expected = lowvit.predict(model, "cat.jpg")[0]["predictions"]
    assert expected
    assert sorted(line.split(" at")[0] for line in printed) == sorted(f"green {b['probability']:.2f}" for b in expected)


def test_the_examples_of_extending_work(tmp_path, monkeypatch, train, quantized_run, capsys):
    for table, key in (VISION_TOWERS, "BlipModel"), (TASKS, "pixels"), (EXPORTERS, "codes"):
        monkeypatch.setitem(table, key, None)  # so that it is taken out afterwards
    for snippet in blocks("docs/architecture.md", "python"):
        exec(snippet, {})

    blip = shaken(hf.BlipModel(hf.BlipConfig(text_config=TEXT, vision_config=MLP)))
    blip.save_pretrained(tmp_path / "blip")
    run = train(
        "--wbits 8 --abits 8 --epochs 0 --mean 0.5 --std 0.5 --crop-pct 1 --crop-mode squash",
        model=tmp_path / "blip",
        out="tower",
    )
    found, expected = (m(images(2, SIDE)) for m in (lowvit.load(run / "float.safetensors"), blip.vision_model))
    torch.testing.assert_close(dict(found), dict(expected), atol=1e-4, rtol=0)
    assert summary(run)["scores"]["last"]["cosine"] > 0.99

    save_family("segformer", tmp_path / "segformer")
    monkeypatch.setattr("lowvit.models.architectures.transformers_models.task_name", lambda model: "pixels")
    run = train("--wbits 8 --abits 8", model=tmp_path / "segformer")
    assert summary(run)["scores"]["last"]["same_pixels"] > 90 and "Same pixels" in capsys.readouterr().out

    for _ in range(2):
        cli("export", quantized_run, "--out", tmp_path / "m.codes")
    assert load_file(tmp_path / "m.codes")["blocks.0.mlp.fc1"].max() == 3


def test_the_example_table_is_read(tmp_path, data, model_file):
    (tmp_path / "photos").symlink_to(data)
    (tmp_path / "table.csv").write_text(*blocks("docs/data.md", "csv"))
    assert lowvit.evaluate(model_file, tmp_path / "table.csv")["images"] == 1


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_links_to_sections_find_their_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([\w./]*)#([^)]+)", page.read_text())]
    broken = [link for link in links if link[2] not in anchors(link[0].parent / (link[1] or link[0].name))]
    assert links and broken == []


def test_the_demo_runs_from_end_to_end(tmp_path, monkeypatch, capsys):
    assert demo.SUBSET.stat().st_size < 5e6
    with np.load(demo.SUBSET) as subset:
        np.savez(tmp_path / "few.npz", **{key: subset[key][:64] for key in subset})
    monkeypatch.setattr(demo, "SUBSET", tmp_path / "few.npz")
    monkeypatch.setitem(demo._ARCHITECTURE, "depth", 1)
    cli("demo --out", tmp_path / "my demo")
    folder, gains = tmp_path / "my demo", capsys.readouterr().out.partition("What was gained")[2]
    assert all((folder / name).exists() for name in ("model.onnx", "model.safetensors", "w2a1/report.html"))
    scores = summary(folder / "w2a1")["scores"]
    for row, key in ("float", "reference"), ("calibrated", "start"), ("trained", "best"):
        assert re.search(rf"{row} +{scores[key]['top1']:.2f}", gains)
    assert re.search(r"int8, per channel +\d", gains) and re.search(r"W[\d.]+A8, calibrated", gains)
    assert re.search(rf"W2A1, trained .* {megabytes((folder / 'model.safetensors').stat().st_size)}", gains)
    assert re.search(rf"in C +c/weights.bin +{megabytes((folder / 'c/weights.bin').stat().st_size)} +\d", gains)
    monkeypatch.setenv("CC", "no-such-compiler")
    demo_gains.print_speed(folder / "float", folder / "c")
    assert "not built or timed: no-such-compiler was not found" in capsys.readouterr().out
