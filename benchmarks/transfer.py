"""Segmentation and detection on Penn-Fudan, from given starts at equal steps."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

import selftaught


def convert(source, target):
    """Into the layouts that finetune reads. Each mask numbers its pedestrians, which gives their boxes too."""
    shutil.copytree(source / "PNGImages", target / "images", dirs_exist_ok=True)
    shutil.copytree(source / "PedMasks", target / "masks", dirs_exist_ok=True)
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "pedestrian"}]}
    for number, path in enumerate(sorted((target / "masks").glob("*.png"))):
        mask = np.asarray(Image.open(path))
        coco["images"].append({"id": number, "file_name": path.name.replace("_mask", "")})
        for value in np.unique(mask)[1:]:
            left, top, right, bottom = Image.fromarray(mask == value).getbbox()
            coco["annotations"].append(
                {"image_id": number, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}
            )
    (target / "boxes.json").write_text(json.dumps(coco))
    return target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="train/ and test/, each with PNGImages and PedMasks")
    parser.add_argument("models", nargs="+", help="run folders, public:NAME or random:NAME")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--size", type=int, default=160)
    parser.add_argument("--out", type=Path, default=Path("runs/transfer"))
    args = parser.parse_args()
    train, test = (convert(args.data / split, args.out / split) for split in ("train", "test"))
    print("| Start | mIoU | AP | AP at 0.5 |\n|---|---|---|---|")
    for number, model in enumerate(args.models):
        same = {"steps": args.steps, "size": args.size}
        masks = selftaught.finetune(
            model, train, args.out / f"masks{number}", test=test, task="segment", set={"binary": True}, **same
        )
        boxes = selftaught.finetune(
            model, train / "boxes.json", args.out / f"boxes{number}", test=test / "boxes.json", task="detect", **same
        )
        print(f"| `{model}` | {masks.miou:.3f} | {boxes.ap:.3f} | {boxes.ap50:.3f} |", flush=True)


if __name__ == "__main__":
    main()
