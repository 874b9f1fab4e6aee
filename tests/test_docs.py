"""The manual's commands and code run as written, at toy size. What cannot run in a test must at least parse."""

import argparse
import ast
import inspect
import re
import runpy
import shlex
import tomllib
import zlib
from pathlib import Path

import pytest
import typer
from samples import write_classes, write_clips, write_labels, write_scenes, write_sentences
from torch.distributed.run import get_args_parser

import selftaught
from selftaught.cli import app
from selftaught.experiments.declaration import read_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
COMMANDS = typer.main.get_command(app).commands
SHELL = r"(?:\w+=\S+ )*(?:selftaught|\./run|python3?|pip|torchrun|srun) "
TOY = {"steps": 2, "epochs": None, "minutes": None, "seeds": 1, "processes": None, "device": None}


def examples(text):
    """The language and the code of each Python block, and of each line of a shell block, fenced or indented."""
    blocks = rf"^ *```(\w*)\n(.*?)^ *```|^ {{4}}({SHELL}[^\n]*)"
    for language, code, indented in re.findall(blocks, text.replace("\\\n", " "), re.DOTALL | re.MULTILINE):
        if language == "python":
            yield language, code
        elif indented or language in ("bash", "sh"):
            yield from (("bash", line) for line in (indented or code).splitlines())


def words_of(line):
    return shlex.split(re.sub(r"^(\w+=\S+ )*", "", line), comments=True)


def parsed(words):
    return COMMANDS[words[0]].make_context(words[0], words[1:])


def check_script(words):
    """Its imports load and its own parser takes the arguments. It is stopped there."""

    class Parsed(Exception):
        pass

    def stopping(parse):
        def stop(parser):
            raise Parsed(parse(parser, words[1:]))

        return stop

    assert "argparse" in (ROOT / words[0]).read_text()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        for name in ("parse_args", "parse_intermixed_args"):
            patch.setattr(argparse.ArgumentParser, name, stopping(getattr(argparse.ArgumentParser, name)))
        patch.syspath_prepend((ROOT / words[0]).parent)
        runpy.run_path(str(ROOT / words[0]), run_name="__main__")


def check_names(words):
    """The commands, flags, extras and scripts in a line exist. The line may have placeholders, or be a part of one."""
    ours = next((n for n, word in enumerate(words) if word in ("selftaught", "./run")), len(words))
    before, (name, *rest) = words[:ours], words[ours + 1 :] or ["COMMAND"]

    def flags(some):
        return {word.partition("=")[0] for word in some if word.startswith("--")} - {"--help"}

    if name.islower() and words[ours : ours + 2] != ["./run", "test"] and not name.startswith("-"):
        assert flags(rest) <= {flag for parameter in COMMANDS[name].params for flag in parameter.opts}
    if "torchrun" in before:
        assert flags(before[before.index("torchrun") :]) <= set(
            re.findall(r"--[\w-]+", get_args_parser().format_help())
        )
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for word in before:
        assert all(extra in extras for listed in re.findall(r"\.\[(.*)]", word) for extra in listed.split(","))
        assert not word.startswith("benchmarks/") or (ROOT / word).exists()


def provide(name, key, options):
    """Toy data of the kind that this argument's name and command call for. Returns where it is."""
    path, first = Path(name), zlib.crc32(name.encode()) % 1000 * 20
    if "://" in name or path.suffix not in ("", ".csv", ".json", ".txt") or "*" in name:
        return provide(f"stand-in-{first}", key, options)  # no test may reach for a server
    if path.suffix == ".csv" and (columns := options.get("label_column")):
        rows = [(image, *[n % 2] * len(columns)) for n, image in enumerate(sorted(Path("images").glob("*/*")))]
        write_labels(path, rows, header=("path", *columns))
    elif path.suffix == ".csv" and key == "train":
        write_labels(path, [(image, image.parent.name) for image in Path("images").glob("*/*")])
    elif path.exists():
        pass
    elif path.suffix == ".txt":
        write_sentences(path, 9)
    elif path.suffix == ".csv":
        lines = write_sentences(path, 9, first).read_text().splitlines()
        write_labels(path, zip(lines, lines[::-1], range(9), strict=True), header=("a", "b", "score"))
    elif options.get("task") in ("segment", "detect"):
        write_scenes(path.parent if path.suffix else path, 4, first)
    elif options.get("method") == "frame-order":
        write_clips(path, 15, first)
    else:
        write_classes(path, 12, first, bands=max(3, *map(int, (options.get("bands") or "3").split(","))))
    return name


def run_at_toy_size(words):
    with parsed(words) as context:
        options = context.params
        trains = words[0] != "fit" or any(options[key] for key in ("method", "backbone", "weights", "steps", "epochs"))
        options |= {key: value for key, value in TOY.items() if key in options and (trains or key != "steps")}
        options |= {"recall": "across=0.3"} if options.get("recall") else {}  # all that four labels can promise
        for key in ("images", "train", "test", "query"):
            if options.get(key):
                options[key] = provide(options[key], key, options)
        context.command.invoke(context)


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page.read_text()))], ids=lambda p: p.stem)
def test_examples_run(page, tmp_path, monkeypatch, encoder, stand_in):
    monkeypatch.setattr("selftaught.training.setup.DEFAULT_BACKBONE", "test_resnet")
    monkeypatch.setattr("selftaught.training.text.DEFAULT_ENCODER", str(encoder))
    monkeypatch.chdir(tmp_path)
    provide("images", "images", {})
    for language, code in examples(page.read_text()):
        print(code)  # so that a failure shows which
        if language == "python" and (file := re.match(r"# (\w+\.py)\n", code)):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code if "selftaught.fit(" in code else re.sub(r"\b(minutes|epochs|steps)=[\d.]+", "steps=2", code), {})
        elif words := words_of(re.sub(r"\btext:\S+", f"text:{encoder}", code)):
            check_names(words)
            if words[0] == "selftaught" and words[1] not in ("demo", "label"):  # each has tests of its own
                run_at_toy_size(words[1:])
            elif "selftaught" in words:
                parsed(words[words.index("selftaught") + 1 :])
            elif words[0] == "python" and words[1].startswith("benchmarks/"):
                check_script(words[1:])


def test_commands_and_calls_within_sentences_exist():
    spans = [span for page in PAGES for span in re.findall(r"(?<!`)`([^`\n]+)`(?!`)", page.read_text())]
    lines, calls = ([span for span in spans if re.match(start, span)] for start in (SHELL, r"selftaught\.\w+\("))
    assert lines and calls
    for line in lines:
        check_names(words_of(line))
    for call in (node for span in calls for node in ast.walk(ast.parse(span)) if isinstance(node, ast.Call)):
        if ast.unparse(call.func.value) == "selftaught":
            signature = inspect.signature(getattr(selftaught, call.func.attr))
            signature.bind_partial(*call.args, **{keyword.arg: None for keyword in call.keywords})


@pytest.mark.parametrize(
    "line",
    [
        "selftaught pretran images",
        "srun selftaught pretrain images --minuts 3",
        "torchrun --nodes 2 -m selftaught pretrain",
        "pip install .[nothing]",
        "python benchmarks/gone.py",
    ],
)
def test_a_wrong_example_is_noticed(line):
    ((_, code),) = examples(f"Text.\n\n    {line}\n")
    with pytest.raises((AssertionError, KeyError)):
        check_names(words_of(code))


def test_the_guides_method_learns_on_two_processes(train, tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/own-method.md").read_text(), re.DOTALL)[1]
    (tmp_path / "uniform.py").write_text(code)
    options = {"backbone": "tiny", "steps": 40, "device": "cpu", "processes": 2}
    done = selftaught.pretrain(train, tmp_path / "run", method=f"{tmp_path / 'uniform.py'}:Uniform", **options)
    assert done.after["loss"] < -1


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
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
