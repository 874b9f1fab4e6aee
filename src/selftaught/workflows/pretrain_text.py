"""Learn from a text file."""

import hashlib
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from selftaught.console import say
from selftaught.data.files import sample_rows
from selftaught.data.sentences import Sentences, Text, pair_hash, read_text
from selftaught.devices import pick_device, seeded
from selftaught.engine import train
from selftaught.engine.monitors import TASK_SAMPLE, Monitor, Row, health, score_own_task
from selftaught.engine.records import CHECKPOINT
from selftaught.errors import require
from selftaught.method import TextMethod
from selftaught.model.text import PREFIX, is_text, open_text_model, save_text_model
from selftaught.views import Dice
from selftaught.workflows import evidence
from selftaught.workflows.pretrained import Pretrained
from selftaught.workflows.request import Request, command_line
from selftaught.workflows.runs import open_run
from selftaught.workflows.start import weights_digest

DEFAULT_ENCODER = "distilbert/distilbert-base-uncased"
WATCHED = 128  # sentences


def pretrain_text(kind: type[TextMethod], request: Request, arguments: dict[str, Any]) -> Pretrained:
    flags = request.flags
    unused = [
        name
        for name in ("size", "domain", "tile", "bands", "train")
        if getattr(flags, name, arguments[name]) is not None
    ]
    require(not unused, f"{kind.name} learns from text, and has no use for --{', --'.join(unused)}.")
    earlier = flags.weights not in (None, "public")
    require(
        not earlier or is_text(flags.weights), "For text, --weights takes a run on text. Name a model with --backbone."
    )
    text, where = kind.rows_of(read_text(arguments["images"])), pick_device(arguments["device"])
    require(len(text.rows) > 1, f"{arguments['images']} has too few different sentences: training needs at least two.")
    config = request.apply(kind.defaults(flags.batch_size, len(text.rows)))
    held_out = _unseen(read_text(arguments["test"]), text) if arguments["test"] else None

    with open_run(arguments["out"], "pretrain") as run:
        run.expect(request.identity() | {"method": kind.name})
        run.expect_content("sentences", hashlib.sha256(repr(text.rows).encode()).hexdigest())
        if run.finished():
            (run.folder / CHECKPOINT).unlink(missing_ok=True)  # a kill may have left it
            return replace(run.result(Pretrained), out=str(run.folder))
        settings = config.kept_by(run).settings
        start = str(flags.weights) if earlier else PREFIX + (flags.backbone or DEFAULT_ENCODER)
        model = open_text_model(start, str(where), predicts_tokens=kind.predicts_tokens)
        run.expect_content("starting weights", weights_digest(model))
        with seeded(flags.seed):
            method = kind(model, settings).to(where)
        method.check_data(text)
        model.paired |= {pair_hash(row) for row in text.rows if len(row) > 1}

        def batches(rows: Text) -> Sentences:
            return Sentences(rows, lambda lines: model.tokenise(lines, settings.tokens), settings.batch_size, where)

        source, sample = batches(text), [text.rows[row][0] for row in sample_rows(len(text.rows), WATCHED)]
        exam = batches(held_out) if held_out else source
        count = min(TASK_SAMPLE, 8 * settings.batch_size * (flags.steps or TASK_SAMPLE))
        say(f"Plan: {kind.name} on {model.name}, on {where}; {len(source):,} rows; batch {settings.batch_size}.")
        run.begin()
        before: Row = {f"{name}_before": value for name, value in score_own_task(method, exam, count)[0].items()}
        monitor = Monitor(lambda: health(torch.from_numpy(model.embed(sample))))
        outcome = train(
            method, source, run.folder, request.budget, where, flags.seed, config.runtime, monitor, "Pretraining"
        )
        outcome = replace(
            outcome, task=score_own_task(method, exam, count)[0] | before | {"held_out": int(exam is not source)}
        )
        save_text_model(model, run.folder)

        done = Pretrained.of(outcome, run.folder, len(source), [], kind, model.name, settings.tokens)
        with torch.no_grad():
            batch = exam.batch(np.sort(sample_rows(len(exam), 64)))
            examples = method.examples(method.views(batch, Dice(batch["index"])))[:8]
        facts = {"backbone": model.name, "text": f"{len(source):,} rows"}
        sections = evidence.of_outcome(method, outcome, facts, where), {"examples": examples}
        evidence.publish(run, command_line("pretrain", arguments), done.verdict, *sections)
        run.finish(asdict(done))
        (run.folder / CHECKPOINT).unlink()
        return done


def _unseen(test: Text, trained: Text) -> Text:
    seen = set(trained.sentences)
    rows: list[tuple[str, ...]] = [(sentence,) for sentence in dict.fromkeys(test.sentences) if sentence not in seen]
    require(rows, "Every test sentence is also among the training sentences. Test on other text.")
    return Text(rows)
