"""The rival of `fit`: a frozen DINOv2-S at 224 px under a logistic regression, with nothing from selftaught."""

import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MEAN, STD = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD


class Pictures(Dataset):
    def __init__(self, paths, size):
        self.paths = paths
        resize = v2.Resize((size, size), v2.InterpolationMode.BICUBIC)
        self.prepare = v2.Compose([resize, v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        return self.prepare(Image.open(self.paths[number]).convert("RGB"))


def network(name="vit_small_patch14_dinov2", size=224):
    return timm.create_model(name, pretrained=True, img_size=size, num_classes=0).eval().to(DEVICE)


@torch.no_grad()
def features(net, paths, size=224, bf16=False):
    """On a GPU there is a loader worker on every core. On a CPU the network needs the cores itself."""
    on_gpu = DEVICE == "cuda"
    loading = {"batch_size": 128, "num_workers": torch.get_num_threads(), "pin_memory": True} if on_gpu else {}
    with torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
        batches = DataLoader(Pictures(paths, size), **{"batch_size": 16} | loading)
        return torch.cat([net(batch.to(DEVICE, non_blocking=True)) for batch in batches]).float().cpu().numpy()


def classify(train_features, labels, test_features):
    return LogisticRegression(max_iter=1000).fit(train_features, labels).predict(test_features)
