"""Adapt a frozen encoder to unlabelled images, in closed form."""

from dataclasses import dataclass

import numpy as np

from selftaught.commands import command
from selftaught.commands.options import AdaptOptions
from selftaught.console import say
from selftaught.data.files import Skipped, report_skipped
from selftaught.devices import free_to_train
from selftaught.features.adaptation import Adaptation, changed_pairs
from selftaught.features.changes import changes_of
from selftaught.features.plan import Demand
from selftaught.model import save
from selftaught.reporting import sections
from selftaught.runs.folder import open_run
from selftaught.runs.options import PretrainingOptions
from selftaught.runs.request import Request
from selftaught.training.foundation import RESERVE, Foundation, deadline_of, describe, summarise_pool, summariser


@dataclass(frozen=True)
class Adapted:
    """The result of `adapt`."""

    out: str
    images: int  # that it was adapted to
    skipped: list[Skipped]
    backbone: str
    size: int
    width: int
    ignores: list[str]  # the kinds of change that it has learned to ignore
    warnings: list[str]


@command(AdaptOptions)
@free_to_train()
def adapt(options: AdaptOptions) -> Adapted:
    """Fit an encoder to the images below a folder without any gradient step, and save it in `out`.

    It takes as many of the images as `minutes` allow. More minutes on the same `out` carry on from there.
    """
    given = {name: value for name, value in vars(options).items() if name not in ("images", "out")}
    request = Request.read(PretrainingOptions(**given))
    changes = changes_of(options.domain)

    with open_run(options.out, options, request.identity() | {"minutes": None}) as run:
        foundation = Foundation.open(run, options.images, request)
        deadline = deadline_of(request)
        rungs = foundation.rungs(options.size, larger=options.backbone is None)
        plan = foundation.plan(run, rungs, Demand(len(foundation.files)), deadline, RESERVE)
        store, rows = foundation.pool(plan.pool, None)
        report_skipped(store.files.skipped)
        if earlier := run.earlier_result(Adapted, store, foundation.reading(plan)):
            return earlier
        run.begin()

        model = summariser(run, foundation.encoder(plan), store.files)
        say(f"Plan: {describe(model)}, adapted to {len(rows):,} images. It learns to ignore: {', '.join(changes)}.")
        some, summaries = summarise_pool(model, store.files.take(rows[: plan.views]), deadline, 0, plan.views)
        pairs = changed_pairs(model, some, summaries, changes)
        files, summaries = summarise_pool(model, store.files, deadline, RESERVE, plan.views)
        adapted = Adaptation(model, summaries, pairs).model(changes)
        adapted.domain = options.domain or adapted.domain
        save(adapted, run.folder)

        skipped = store.files.skipped + files.skipped
        result = Adapted(
            str(run.folder), len(files), skipped, plan.backbone, plan.size, adapted.width, list(changes), warnings=[]
        )
        run.write_report(
            "The encoder is adapted. Only labels can tell whether that helped: run evaluate or fit.",
            sections.of_adaptation(
                adapted, describe(adapted), store, np.isin(store.files.names, files.names), summaries
            ),
            sections.of_skipped(skipped),
        )
        return run.finish(result)
