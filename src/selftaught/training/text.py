"""A stage of pretraining on sentences. It uses the same loop as `Stage`, with a text encoder in place of a backbone."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from selftaught.console import say
from selftaught.data.files import sample_rows
from selftaught.data.sentences import Sentences, Text, pair_hash, read_text
from selftaught.devices import pick_device, seeded
from selftaught.engine import Outcome, Runtime, train
from selftaught.engine.monitors import TASK_SAMPLE, Monitor, health, score_own_task
from selftaught.errors import require
from selftaught.method import TextMethod
from selftaught.model.network import weights_digest
from selftaught.model.text import PREFIX, is_text, open_text_model, save_text_model
from selftaught.reporting import sections
from selftaught.runs.folder import Run
from selftaught.runs.options import PretrainingOptions
from selftaught.runs.request import Request
from selftaught.views import Dice

DEFAULT_ENCODER = "distilbert/distilbert-base-uncased"
MONITORED = 128  # sentences


@dataclass(frozen=True)
class TextStage:
    """A text method with its sentences, ready to train."""

    method: TextMethod
    text: Text
    test: Text | None
    runtime: Runtime
    request: Request[PretrainingOptions]

    @classmethod
    def of(cls, kind: type[TextMethod], text: Text, test: Text | None, request: Request, run: Run) -> "TextStage":
        """Load the encoder that the request names, and set the method up on it."""
        options = request.options
        config = run.keep_settings(request.apply(kind.defaults(options.batch_size, len(text.rows))))
        resumes = options.weights not in (None, "public")
        advice = "For text, --weights takes a run on text. Name a model with --backbone."
        require(not resumes or is_text(options.weights), advice)
        name = options.weights if resumes else PREFIX + (options.backbone or DEFAULT_ENCODER)
        model = open_text_model(name, options.device, predicts_tokens=kind.predicts_tokens)
        run.expect_content("starting weights", weights_digest(model))
        with seeded(request.seed):
            method = kind(model, config.settings).to(pick_device(options.device))
        method.check_data(text)
        model.paired |= {pair_hash(row) for row in text.rows if len(row) > 1}
        return cls(method, text, test, config.runtime, request)

    @property
    def device(self) -> torch.device:
        return pick_device(self.request.options.device)

    def run(self, folder: Path) -> Outcome:
        """Train the encoder and save it in `folder`. The checkpoint stays until the run is finished."""
        method, model, request = self.method, self.method.model, self.request
        source = self._batches(self.text)
        scored = self._batches(self.test) if self.test else source
        count = min(TASK_SAMPLE, 8 * method.settings.batch_size * (request.options.steps or TASK_SAMPLE))
        batch_size = method.settings.batch_size
        say(f"Plan: {method.name} on {model.name}, on {self.device}; {len(source):,} rows; batch {batch_size}.")
        before = {f"{name}_before": value for name, value in score_own_task(method, scored, count)[0].items()}
        sample = [self.text.rows[row][0] for row in sample_rows(len(self.text.rows), MONITORED)]
        monitor = Monitor(lambda: health(torch.from_numpy(model.embed(sample))))
        outcome = train(
            method, source, folder, request.budget, self.device, request.seed, self.runtime, monitor, "Pretraining"
        )
        after = score_own_task(method, scored, count)[0]
        save_text_model(model, folder)
        return replace(outcome, task=after | before | {"held_out": int(self.test is not None)})

    @torch.no_grad()
    def section(self, outcome: Outcome) -> sections.Section:
        """Return what the report shows of this stage."""
        source = self._batches(self.test or self.text)
        batch = source.batch(np.sort(sample_rows(len(source), 64)))
        examples = self.method.examples(self.method.views(batch, Dice(batch["index"])))[:8]
        facts = {"backbone": self.method.model.name, "text": f"{len(self.text.rows):,} rows"}
        return sections.of_outcome(self.method, outcome, facts, self.device) | {"examples": examples}

    def _batches(self, text: Text) -> Sentences:
        model, settings = self.method.model, self.method.settings
        return Sentences(text, lambda lines: model.tokenise(lines, settings.tokens), settings.batch_size, self.device)


def unseen_sentences(test: str | Path, train: Text) -> Text:
    """Read the test sentences, less those that training sees."""
    seen = set(train.sentences)
    rows: list[tuple[str, ...]] = [(line,) for line in dict.fromkeys(read_text(test).sentences) if line not in seen]
    require(rows, "Every test sentence is also among the training sentences. Test on other text.")
    return Text(rows)
