"""The guides' commands and code run as written, at toy size."""

import re
import shlex
from pathlib import Path

import pytest
import timm
from samples import write_classes, write_labels, write_scenes, write_sentences

import selftaught
from selftaught.experiments.declaration import read_study

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("guide", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda path: path.stem)
def test_guide(guide, tmp_path, monkeypatch, command, encoder):
    create = timm.create_model

    def without_download(name, pretrained=False, **options):
        return create(name, pretrained=pretrained and name.startswith("local-dir:"), **options)

    monkeypatch.setattr(timm, "create_model", without_download)
    monkeypatch.setattr("selftaught.workflows.start.DEFAULT_BACKBONE", "test_resnet")
    monkeypatch.chdir(tmp_path)
    for name, first in (("images", 0), ("train", 100), ("test", 200)):
        write_classes(Path(name), 12, first=first)
    monkeypatch.setattr("selftaught.workflows.pretrain_text.DEFAULT_ENCODER", str(encoder))
    write_scenes(Path("scenes"), 4), write_scenes(Path("more-scenes"), 2, first=9)
    lines = write_sentences(Path("sentences.txt"), 9).read_text().splitlines()
    write_labels(Path("rated.csv"), zip(lines, lines[::-1], range(9), strict=True), header=("a", "b", "score"))
    blocks = re.findall(r"```(bash|python)\n(.*?)```", guide.read_text(), re.DOTALL)
    assert blocks
    for language, code in blocks:
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
            continue
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            if "--train labels.csv" in line:
                write_labels(Path("labels.csv"), [(path, path.parent.name) for path in Path("images").glob("*/*")])
            assert command(*shlex.split(re.sub(r"--minutes \d+", "--steps 2", line))[1:])


def test_the_guides_method_learns_on_two_processes(train, tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/own-method.md").read_text(), re.DOTALL)[1]
    (tmp_path / "uniform.py").write_text(code)
    options = {"backbone": "tiny", "steps": 40, "device": "cpu", "processes": 2}
    done = selftaught.pretrain(train, tmp_path / "run", method=f"{tmp_path / 'uniform.py'}:Uniform", **options)
    assert done.after["loss"] < -1 and len(code.splitlines()) <= 40


def test_the_manuals_grid_is_a_study(tmp_path):
    (tmp_path / "grid.toml").write_text(
        re.search(r"```toml\n(.*?)```", (ROOT / "docs/studies.md").read_text(), re.DOTALL)[1]
    )
    assert len(read_study(tmp_path / "grid.toml").cells()) == 6


def test_the_manual_names_every_method_and_its_settings():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    for method in selftaught.methods().methods:
        assert not [
            name for name in (method.name, *method.settings.keys() - {"batch_size"}) if f"`{name}`" not in manual
        ]


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
