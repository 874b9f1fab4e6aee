"""What is particular to one method."""

import json

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import method_for, same_weights, source_of, untrained, write_classes
from torch.testing import assert_close

import selftaught
from selftaught.engine.diagnosis import diagnose
from selftaught.engine.step import PEAK, Stepper
from selftaught.losses.vectors import unit
from selftaught.method import METHODS, Job
from selftaught.method.memory import Bank, Queue, rising
from selftaught.nets import selective
from selftaught.nets.transformers import from_patches, to_patches
from selftaught.views import Dice, Views
from selftaught.views.blocks import block_distances

VIT = "vit_mini_patch4"
SWITCHES = {
    "instdisc": ["loss=softmax"],
    "moco-v2": [
        *(f"dictionary={kind}" for kind in ("bank", "batch", "two-encoders")),
        *("batch_norm=local", "batch_norm=global", "symmetric=true", "head=linear", "negatives=3"),
    ],
    "simclr": [
        *("loss=nt-logistic", "loss=triplet", "loss=triplet semi_hard=true", "similarity=euclidean", "similarity=dot"),
        *("head=none", "head=linear", "predictor=true", "stop_gradient=true"),
    ],
    "simclr-v2": ["memory=0", "head_layers=2"],
    "swav": ["predictor=true", "stop_gradient=false", "queue=0", "local_views=0"],
    "simsiam": [
        *(f"predictor={kind}" for kind in ("decayed", "frozen", "none")),
        *(f"head_norm={kind}" for kind in ("none", "hidden", "all")),
        *("stop_gradient=false", "similarity=cross-entropy", "symmetric=false", "symmetric=false views=4"),
        *("alternation=2", "target_momentum=0.8"),
    ],
    "densecl": ["dense_share=0"],
    "mae": ["normalise_patches=false", "mask_ratio=0.5"],
}


def stepper_for(train, name, device="cpu", **settings):
    return Stepper(method_for(name, **settings), source_of(train, device), torch.device(device), 0, "fp32")


def trained(train, name, steps=3, **settings):
    stepper = stepper_for(train, name, **settings)
    assert all(stepper(step, steps).isfinite().all() for step in range(steps))
    return stepper.method


@pytest.mark.parametrize("name", SWITCHES)
def test_each_switch_changes_what_is_learned(name, train):
    options = {"batch": 30, "size": 8, "steps": 4, "hidden_width": 16, "output_width": 16}
    options = {"steps": 2} if name == "mae" else options
    seen = [trained(train, name, **options).model.backbone]
    for switch in SWITCHES[name]:
        settings = dict(word.split("=") for word in switch.split())
        backbone = trained(train, name, **options, **settings).model.backbone
        assert not any(same_weights(backbone, other) for other in seen), switch
        seen.append(backbone)


@given(size=st.integers(0, 40), batch=st.integers(1, 50), steps=st.integers(1, 5))
def test_a_queue_holds_the_newest_keys(size, batch, steps):
    queue, keys = Queue(size, 4), torch.randn(steps * batch, 4)
    for rows in torch.arange(len(keys)).split(batch):
        queue.push(keys[rows], rows)
    held = queue.owners[queue.owners >= 0]
    assert len(held) == min(size, len(keys)) and (held >= len(keys) - batch * -(-size // batch)).all()
    assert_close(queue.keys[queue.owners >= 0], torch.nn.functional.normalize(keys[held]))


def test_a_bank_blends_what_it_has_seen():
    bank, index, (east, north) = Bank(5, 2), torch.tensor([3]), torch.eye(2)[:, None]
    bank.update(index, 7 * east, 0.75)
    bank.update(index, north, 0.75)
    assert_close(bank.rows[3], torch.tensor([3, 1]) / 10**0.5)


def test_queues_follow_the_number_of_images():
    assert METHODS["moco-v2"].defaults(Job(500, 224, "resnet18", "random", 2**24)).negatives < 500
    imagenet = METHODS["moco-v2"].defaults(Job(1_281_167, 224, "resnet50", "random", 2**24, width=2048))
    assert (imagenet.negatives, imagenet.batch_size, imagenet.teacher_momentum) == (65536, 256, 0.999)


def test_the_teachers_momentum_reaches_one_only_at_the_end():
    assert rising(0.9, torch.tensor([0, 0.5, 1])).tolist() == pytest.approx([0.9, 0.95, 1])


@pytest.mark.parametrize("name", ["moco-v2", "byol"])
def test_a_teacher_is_a_moving_average(name, train):
    stepper, start = stepper_for(train, name, teacher_momentum=0.75), next(untrained("tiny_0.5x").parameters())
    stepper(0, 1)
    teacher = stepper.method.keys if name == "moco-v2" else stepper.method.teacher
    assert_close(next(teacher.parameters()) - start, 0.25 * (next(stepper.method.model.parameters()) - start))


@pytest.mark.parametrize(("batch_norm", "same_company"), [("shuffled", False), ("local", True)])
def test_a_query_and_its_key_are_normalised_in_different_company(batch_norm, same_company):
    x = torch.rand(16, 3, 16, 16)
    queries, keys = method_for("moco-v1", 16, batch_norm=batch_norm).encode([torch.cat([x, x])])
    assert torch.allclose(queries, keys, atol=1e-6) == same_company
    assert_close(*method_for("moco-v1", 16, batch_norm=batch_norm).eval().encode([torch.cat([x, x])]))  # in order


@pytest.mark.parametrize("frozen", [True, False])
def test_moco_v3_freezes_the_patch_projection(frozen, train):
    before, after = (trained(train, "moco-v3", n, backbone=VIT, freeze_patches=frozen).model.backbone for n in (0, 2))
    assert same_weights(before.patch_embed, after.patch_embed) == frozen
    assert torch.equal(before.pos_embed, after.pos_embed) and not same_weights(before.blocks, after.blocks)
    assert all(weight.requires_grad for weight in after.parameters())  # so that fine-tuning trains them


def test_a_gradient_spike_draws_a_warning(train):
    stepper = stepper_for(train, "moco-v3")
    assert stepper(0, 9)[stepper.names.index(PEAK)] > 0
    history = [{"step": step, PEAK: 1 + step % 3} for step in range(30)]
    assert not diagnose(history, None, 60)
    history[17][PEAK] = 100
    assert "near step 17" in diagnose(history, None, 60)[0]


@pytest.mark.parametrize("stop_gradient", [True, False])
def test_simsiam_collapses_without_its_stop_gradient(stop_gradient, train, tmp_path):
    options = {"method": "simsiam", "backbone": "tiny", "steps": 150, "batch_size": 20, "size": 8}
    done = selftaught.pretrain(train, tmp_path, set={"stop_gradient": stop_gradient}, **options)
    assert ["collapsed" in warning for warning in done.warnings] == ([] if stop_gradient else [True])


def test_simsiams_targets_stay_put_between_alternations(train):
    for steps, fresh in ((2, False), (3, True)):
        method = trained(train, "simsiam", steps, alternation=3)
        assert torch.allclose(next(method.earlier.parameters()), next(method.model.parameters())) == fresh


@pytest.mark.parametrize(
    ("name", "millions"),
    [("resnet50_1x", 24), ("resnet50_1x_sk", 35), ("resnet50_2x_sk", 140), ("resnet152_3x_sk", 795)],
)
def test_selective_kernel_resnets_have_the_papers_sizes(name, millions):
    with torch.device("meta"):
        net = selective.resnet(name, 3, small_stem=False)
    assert sum(weight.numel() for weight in net.parameters()) / 1e6 == pytest.approx(millions, abs=0.7)


def test_a_selective_kernel_resnet_trains_and_loads(train, tmp_path):
    selftaught.pretrain(train, tmp_path, method="simclr-v2", backbone="resnet14_0.25x_sk", size=18, steps=2)
    assert selftaught.load(tmp_path).embed(train).vectors.shape == (60, 512)


@given(channels=st.integers(1, 5), grid=st.integers(1, 3), patch=st.integers(1, 4))
def test_patches_join_again(channels, grid, patch):
    x = torch.rand(2, channels, grid * patch, grid * patch)
    assert torch.equal(to_patches(x, patch)[:, grid - 1], x[:, :, :patch, -patch:].flatten(1))
    assert torch.equal(from_patches(to_patches(x, patch), patch), x)


def test_mae_encodes_only_what_is_visible(train):
    method, lengths = method_for("mae"), []
    method.model.backbone.blocks[0].register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    x, visible, hidden = method.views(source_of(train).batch(torch.arange(4).numpy()), Dice(torch.arange(4)))
    scrambled = from_patches(to_patches(x, 4).scatter(1, hidden[:, :, None].expand(-1, -1, 48), 0.3), 4)
    assert torch.equal(method.paint(x, visible, hidden)[0], method.paint(scrambled, visible, hidden)[0])
    assert lengths[0] == 1 + 16 // 4


def test_mae_is_scored_on_held_out_images_drawn_and_exported(train, held_out, tmp_path):
    done = selftaught.pretrain(train, tmp_path / "run", method="mae", steps=2, test=held_out)
    assert done.task["held_out"] and "On held-out data" in done.verdict
    assert list(json.loads((tmp_path / "run" / "report.json").read_text())["pictures"]) == [
        "crop",
        "visible",
        "painted, on true means",
    ]
    with pytest.raises(selftaught.UserError, match="also among the training"):
        selftaught.pretrain(train, tmp_path / "leak", method="mae", steps=2, test=train / "down")
    selftaught.export(tmp_path / "run", tmp_path / "timm")
    model, x = selftaught.load(tmp_path / "run", device="cpu"), torch.rand(2, 3, 16, 16)
    assert_close(timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True)(model.prepare(x)), model(x))


@given(grid=st.integers(2, 14), seed=st.integers(0, 99))
def test_the_nearest_patches_form_a_block(grid, seed):
    distances = block_distances(Dice(torch.tensor([seed])), grid, 1, area=0.2, aspect=(0.75, 1.5)).view(grid, grid)
    inside = distances <= distances.median()
    assert torch.equal(inside, inside.any(1, keepdim=True) & inside.any(0))


def views_of(method, train, count=4):
    return method.views(source_of(train).batch(torch.arange(count).numpy()), Dice(torch.arange(count)))


def test_i_jepas_context_never_holds_a_target(train):
    _, context, targets = views_of(method_for("i-jepa", size=32), train, 30)
    assert context.shape == (30, 20) and targets.shape == (30, 4, 11)
    assert not (context[:, :, None, None] == targets[:, None]).any()


def test_ibots_student_cannot_see_hidden_patches_but_its_teacher_can(train):
    method = method_for("ibot", local_views=0)
    x, places, hidden = views_of(method, train)
    patches = to_patches(x, 4)
    patches[torch.arange(4)[:, None].expand_as(places)[hidden], places[hidden]] = 0.3
    (z, targets, patch_z, *_), changed = (method.encode([v, places, hidden]) for v in (x, from_patches(patches, 4)))
    assert torch.equal(z, changed[0]) and torch.equal(patch_z, changed[2])
    assert not torch.allclose(targets[0], changed[1][0]) and hidden.any(1).all()


def test_dinov2_is_ibot_without_sinkhorn_and_koleo(train):
    same = {"local_views": 0, "area": "0.4,1", "prototypes": 16}

    def first_loss(name, **settings):
        return stepper_for(train, name, batch=4, size=8, **same, **settings)(0, 1)[0].item()

    changes = {"centring": "mean", "koleo": 0}, {"koleo": 0}, {"centring": "mean"}
    assert [first_loss("dinov2", **change) == first_loss("ibot") for change in changes] == [True, False, False]


def test_a_queue_finds_the_nearest_key():
    queue = Queue(3, 3)
    queue.push(torch.eye(3) * torch.tensor([1, 50, 1]), torch.arange(3))
    assert torch.equal(queue.nearest(torch.tensor([[1.0, 0.9, 0], [-1, 0, 2]])), torch.eye(3)[[0, 2]])


def test_densecl_pairs_cells_by_the_backbones_features():
    """Under the same weights and view, each cell's partner is itself."""
    method, x = method_for("densecl", size=32).eval(), torch.rand(4, 3, 32, 32)
    _, _, queries, keys, _ = method.encode([torch.cat([x, x])])
    assert len(queries) == 16 and not torch.equal(queries[0], queries[1])
    assert_close(queries, keys)


def test_fine_tuning_can_pull_each_class_together(train, tmp_path, refusal):
    def tightness(share):
        settings = {"steps": 10, "batch_size": 12, "device": "cpu", "set": {"contrastive_share": share}}
        selftaught.finetune("random:tiny_0.25x", train, tmp_path / str(share), **settings)
        z = unit(torch.from_numpy(selftaught.load(tmp_path / str(share)).embed(train).vectors))
        same = torch.arange(60)[:, None] // 20 == torch.arange(60) // 20
        return (z @ z.T)[same].mean() - (z @ z.T)[~same].mean()

    assert tightness(0.9) > tightness(0)
    words = ["--backbone=tiny_0.25x", "--set=contrastive_share=0.5", "--out", tmp_path / "student"]
    assert "no use for contrastive_share" in refusal("distill", tmp_path / "0", train, *words)


def test_byols_views_are_lopsided():
    views = Views(area=(1, 1), flip=0, solarise=0.5, lopsided=True)
    (x,) = views(torch.ones(50, 3, 8, 8), torch.ones(50), Dice(torch.arange(50)), (8, 8))
    assert (x[:50] > 0.99).all() and (x[50:] < 0.01).all()


def test_mae_takes_its_patches_from_the_network_and_not_its_name(train):
    assert trained(train, "mae", steps=1, backbone="test_vit", size=32).grid == 2


def test_a_transformer_is_fine_tuned_at_another_size_on_oblong_images(train, tmp_path):
    selftaught.pretrain(train, tmp_path / "run", method="mae", size=32, steps=1, batch_size=4)
    for path in write_classes(oblong := tmp_path / "oblong", 6).glob("*/*"):
        Image.open(path).resize((64, 48)).save(path)
    selftaught.finetune(tmp_path / "run", oblong, tmp_path / "tuned", size=48, steps=1)
    model = selftaught.load(tmp_path / "tuned")
    assert model.preprocessing.size == 48 and model.predict(oblong).probabilities.shape == (6, 3)
    with pytest.raises(selftaught.UserError, match="multiple of 4"):
        selftaught.finetune(tmp_path / "run", oblong, tmp_path / "odd", size=50, steps=1)
