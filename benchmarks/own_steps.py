"""Time the training loop of `pretrain`, without the monitors and the report around it. Prints the settings too."""

import json
import sys
import tempfile

from selftaught.data.files import find_images
from selftaught.devices import best_precision, pick_device
from selftaught.engine import train
from selftaught.method import METHODS
from selftaught.runs.folder import open_run
from selftaught.runs.options import PretrainingOptions
from selftaught.runs.request import Request
from selftaught.settings import flatten
from selftaught.training import recipes
from selftaught.training.setup import start_from


def main(images, *settings):
    request = Request.read(PretrainingOptions(set=settings))
    kind, device = METHODS[request.options.method], pick_device(None)
    with tempfile.TemporaryDirectory() as out, open_run(out, request.options, {}) as run:
        stage = recipes.pretraining(kind, start_from(run, find_images(images), request, kind), request)
        outcome = train(stage.method, stage.source, run.folder, request.budget, device, runtime=stage.runtime)
    used = request.identity() | flatten(stage.method.settings) | {"precision": best_precision(device)}
    print(json.dumps(used | {"images": images, "images_per_second": outcome.images_per_second}))


if __name__ == "__main__":
    main(*sys.argv[1:])
