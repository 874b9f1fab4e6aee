import json

import numpy as np
import pytest
import torch
import transformers
from samples import TOPICS, write_labels, write_sentences
from scipy.stats import spearmanr

import selftaught
from selftaught.data.sentences import Sentences, Text, read_text
from selftaught.method.text.masked_lm import MaskedLM
from selftaught.method.text.simcse import SimCSE
from selftaught.model.text import open_text_model
from selftaught.views import Dice

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def text_run(tmp_path_factory, encoder):
    out = tmp_path_factory.mktemp("text")
    selftaught.pretrain(
        write_sentences(out / "a.txt", 30), out / "run", method="simcse", backbone=str(encoder), steps=3
    )
    return out / "run"


def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path):
    (tmp_path / "clean.txt").write_text("Één, twee\nthree \u2028 four\n", encoding="utf-8")
    (tmp_path / "saved.txt").write_bytes("\ufeffÉén, twee \r\n\r\n \t\r\nthree \u2028 four".encode())
    assert read_text(tmp_path / "saved.txt") == read_text(tmp_path / "clean.txt")
    assert len(read_text(tmp_path / "clean.txt").rows) == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'a b,"c, d",4.5\ne,f,0\n'),
        ("a.csv", "\ufeffFirst;Second;Score\r\na b;c, d;4,5\r\n;;\r\ne;f;0\r\n"),
        ("a.TSV", "a b\tc, d\t4.5\n\ne\tf\t0"),
    ],
)
def test_scored_pairs(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    text = read_text(tmp_path / name)
    assert (text.rows, text.scores.tolist()) == ([("a b", "c, d"), ("e", "f")], [4.5, 0])
    assert text.alike().rows == text.rows[:1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "é\nb".encode("latin-1"), "UTF-8"),
        ("a.txt", "a\nb".encode("utf-16-le"), "UTF-8"),
        ("a.txt", b"\n \n", "no sentences"),
        ("a.txt", b"same\nsame", "too few"),
        ("a.csv", b"a,b,1\nc,d,\ne,f,2", "each row needs"),
    ],
)
def test_text_of_no_use(name, content, message, tmp_path, refusal):
    (tmp_path / name).write_bytes(content)
    assert message in refusal("pretrain", tmp_path / name, "--method=simcse", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_epoch_has_every_sentence_once_in_batches_of_like_length():
    text = Text([("x" * (1 + number % 50),) for number in range(203)])
    source = Sentences(text, lambda lines: [[7] * len(line) for line in lines], 10, CPU)
    order = source.order(np.random.default_rng(0))
    assert sorted(order) == list(range(203))
    assert np.mean([(source.batch(items)["tokens"] < 0).float().mean() for items in order[:200].reshape(-1, 10)]) < 0.2


def test_masking_follows_the_paper(encoder):
    model = open_text_model(f"text:{encoder}", "cpu", predicts_tokens=True)
    method, tokens = (
        MaskedLM(model, MaskedLM.defaults(8, 8)),
        torch.tensor([2, *range(5, 45), 3, -1, -1]).repeat(500, 1),
    )
    shown, places, truth = method.views({"tokens": tokens[:, None]}, Dice(torch.arange(500)))
    seen = shown.gather(1, places)[truth >= 0]
    assert ((truth >= 5).sum(1) == 6).all() and torch.equal(shown[:, [0, -3, -2, -1]], tokens[:, [0, -3, -2, -1]])
    assert (seen == 4).float().mean() == pytest.approx(0.8, abs=0.03)
    assert (seen == truth[truth >= 0]).float().mean() == pytest.approx(0.1, abs=0.03)
    labels = torch.full_like(tokens, -100).scatter(1, places, truth.masked_fill(truth < 0, -100))
    theirs = model.net(**model.inputs(shown), labels=labels).loss
    torch.testing.assert_close(method.scores([shown, places, truth], {})["loss"], theirs)


def test_simcse_with_hard_negatives(encoder):
    method, z = SimCSE(open_text_model(f"text:{encoder}", "cpu"), SimCSE.defaults(4, 4)), torch.randn(3, 4, 8)
    scores = torch.cosine_similarity(z[0, :, None], z[1:].flatten(0, 1), dim=2) / 0.05
    expected = torch.nn.functional.cross_entropy(scores, torch.arange(4))
    torch.testing.assert_close(method.loss(z, {"index": torch.arange(4)}, None), expected)


def test_pairs_teach_what_is_alike(encoder, tmp_path, command):
    rng, labelled = np.random.default_rng(0), tmp_path / "pairs.csv"
    pairs = [(rng.choice(TOPICS[n % 3]), rng.choice(TOPICS[n % 3]), rng.choice(TOPICS[n % 3 - 1])) for n in range(90)]
    write_labels(labelled, pairs, header=("sent0", "sent1", "hard_neg"))
    rated = [
        (f"{a} {TOPICS[i][0]}", f"{b} {TOPICS[j][1]}", int(i == j))
        for i in range(3)
        for j in range(3)
        for a, b in zip(TOPICS[i], TOPICS[j][::-1], strict=True)
    ]
    test = write_labels(tmp_path / "rated.csv", rated, header=("one", "other", "score"))
    words = ["--method=simcse", "--backbone", encoder, "--steps=60", "--batch-size=6", "--set=lr=0.003"]
    command("pretrain", labelled, *words, "--out", tmp_path / "run")
    done = command("evaluate", tmp_path / "run", "--test", test, "--against", f"text:{encoder}")
    assert done["spearman"] > done["against"][0]["spearman"] + 0.3
    a, b = (torch.tensor(selftaught.load(tmp_path / "run").embed([row[n] for row in rated])) for n in range(2))
    assert done["spearman"] == pytest.approx(
        spearmanr(torch.cosine_similarity(a, b), [row[2] for row in rated])[0], abs=0.01
    )


def test_embed_and_export_agree_with_plain_transformers(text_run, tmp_path, command, refusal):
    lines = ["seaa seab seac", "=reda", "cata " * 600]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    for name in ("e.npz", "e.npz", "e.csv"):
        assert command("embed", text_run, tmp_path / "a.txt", "--out", tmp_path / name)["images"] == 3
    for _ in range(2):
        command("export", text_run, "--out", tmp_path / "plain")
    net, tokeniser = (
        kind.from_pretrained(tmp_path / "plain") for kind in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    expected = net(**tokeniser(lines[0], return_tensors="pt")).last_hidden_state.mean(1)[0].detach()
    arrays = np.load(tmp_path / "e.npz")
    np.testing.assert_allclose(arrays["embeddings"][0], expected, atol=1e-5)
    assert arrays["sentences"][1] == "=reda" and "\n'=reda," in (tmp_path / "e.csv").read_text()
    (tmp_path / "plain" / "config.json").write_text("{}")
    assert "unedited" in refusal("export", text_run, "--out", tmp_path / "plain")


def test_a_text_run_reports_continues_and_is_refused_for_images(text_run, train, tmp_path, refusal):
    assert len(json.loads((text_run / "report.json").read_text())["examples"]) == 8
    again = {"method": "masked-lm", "weights": text_run, "steps": 1}
    assert selftaught.pretrain(text_run.parent / "a.txt", tmp_path / "next", **again).steps == 1
    assert "text encoder" in refusal("finetune", text_run, "--train", train, "--out", tmp_path / "run")
    assert "fit is for images" in refusal("fit", train, "--train", train, "--method=simcse", "--out", tmp_path / "run")
    assert "transformers" in refusal("export", text_run, "--out", tmp_path / "a.onnx")
