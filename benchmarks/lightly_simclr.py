"""lightly's SimCLR, set up as in its own examples, with a loader worker on every core. Prints images a second."""

import argparse
import json
import os
import time

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # no call home

import joblib
import torch
import torchvision
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("--backbone", required=True)
    for name in ("--size", "--batch-size", "--steps"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--precision", choices=("fp32", "bf16", "fp16"), required=True)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if args.channels_last else torch.contiguous_format
    backbone = torchvision.models.get_model(args.backbone)
    width, backbone.fc = backbone.fc.in_features, torch.nn.Identity()
    small = args.size <= 64
    if small:
        backbone.conv1, backbone.maxpool = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False), torch.nn.Identity()
    model = torch.nn.Sequential(backbone, SimCLRProjectionHead(width, width, 128)).to(device, memory_format=layout)

    transform = SimCLRTransform(input_size=args.size, **({"cj_strength": 0.5, "gaussian_blur": 0.0} if small else {}))
    dataset, workers = LightlyDataset(args.images, transform=transform), joblib.cpu_count()
    # One long epoch spares it the restart of its workers. The first steps drain what they fetched ahead.
    skip = 2 * workers + 1 if device == "cuda" else 2
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**6)
    loader = torch.utils.data.DataLoader(
        dataset, args.batch_size, sampler=sampler, num_workers=workers, drop_last=True, pin_memory=device == "cuda"
    )
    criterion = NTXentLoss(temperature=0.5 if small else 0.1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.06, momentum=0.9, weight_decay=5e-4)
    dtype = torch.float16 if args.precision == "fp16" else torch.bfloat16

    for step, (views, _, _) in enumerate(loader, 1):
        with torch.autocast(device, dtype, enabled=args.precision != "fp32"):
            loss = criterion(*(model(view.to(device, non_blocking=True, memory_format=layout)) for view in views))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == skip:
            loss.item()
            began = time.perf_counter()
        if step == skip + args.steps:
            loss.item()
            break
    print(json.dumps({"images_per_second": args.steps * args.batch_size / (time.perf_counter() - began)}))


if __name__ == "__main__":
    main()
