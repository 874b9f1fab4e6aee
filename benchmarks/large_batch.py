"""One large batch directly and by gradient caching: how far the gradients differ, and the memory that each takes.

Batch norm is replaced by a norm of each image alone. Each way runs in a process of its own, for a clean peak.
"""

import argparse
import multiprocessing
import resource

import torch
import torch._dynamo  # checkpointing would import it in mid-step, and count its memory

from selftaught.data.batches import Images
from selftaught.data.files import find_images
from selftaught.data.store import open_store
from selftaught.devices import pick_device, seeded
from selftaught.engine.step import Stepper
from selftaught.method import METHODS, Job
from selftaught.model.registry import new_model
from selftaught.nets.backbones import with_layer_norm
from selftaught.settings import override


def peak_bytes(device):
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else on_host


def one_step(args, chunk_size):
    """The gradient, which is SGD's velocity after one step, and the bytes that the step added to the peak."""
    device, store, kind = pick_device(None), open_store(find_images(args.images), args.size), METHODS[args.method]
    model = new_model(args.backbone, False, args.size, store.pixels, None, seed=0)
    settings = kind.defaults(Job(len(store), args.size, args.backbone, "random", 2**40, args.batch_size, model.width))
    with seeded(0):
        method = kind(model, override(settings, {"optimizer": "sgd", "weight_decay": 0}))
    stepper = Stepper(with_layer_norm(method), Images(store, device), device, 0, "fp32")
    stepper.cut_into(chunk_size)
    batch = stepper.inputs(0, 1)
    before = peak_bytes(device)
    stepper.compute(batch)
    return torch.cat([v.flatten() for v in stepper.optimizers.buffers()]).cpu().numpy(), peak_bytes(device) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("--method", default="simclr")
    parser.add_argument("--backbone", default="tiny")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--chunk-size", type=int, default=128)
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        (direct, whole), (cached, chunked) = (pool.apply(one_step, (args, size)) for size in (0, args.chunk_size))
    difference = torch.dist(torch.tensor(cached), torch.tensor(direct)) / torch.tensor(direct).norm()
    print(f"The gradients differ by {difference:.1e} of their norm.")
    print(f"Peak memory of the step: {chunked / 1e6:,.0f} MB against {whole / 1e6:,.0f} MB ({chunked / whole:.0%}).")


if __name__ == "__main__":
    main()
