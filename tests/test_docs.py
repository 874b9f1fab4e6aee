"""The guides' commands and code run as written, at toy size."""

import re
import shlex
from pathlib import Path

import pytest
import timm
from samples import write_classes, write_labels

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("guide", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda path: path.stem)
def test_guide(guide, tmp_path, monkeypatch, command):
    create = timm.create_model

    def without_download(name, pretrained=False, **options):
        return create(name, pretrained=pretrained and name.startswith("local-dir:"), **options)

    monkeypatch.setattr(timm, "create_model", without_download)
    monkeypatch.setattr("selftaught.workflows.start.DEFAULT_BACKBONE", "test_resnet")
    monkeypatch.chdir(tmp_path)
    for name, first in (("images", 0), ("train", 100), ("test", 200)):
        write_classes(Path(name), 12, first=first)
    blocks = re.findall(r"```(bash|python)\n(.*?)```", guide.read_text(), re.DOTALL)
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            if "--train labels.csv" in line:
                write_labels(Path("labels.csv"), [(path, path.parent.name) for path in Path("images").glob("*/*")])
            assert command(*shlex.split(re.sub(r"--minutes \d+", "--steps 2", line))[1:])


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
