"""The rows that the command line builds from sentences, images and arrays."""

import json
import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

from l1sel.cli import select as command
from l1sel.data.rows import Arity, call_model, read_rows
from l1sel.io.images import decode_image
from tests.helpers.cli import run_cli
from tests.helpers.huggingface_models import VOCABULARY, build_bert, build_tokenizer, build_vit


class SelectCalled(Exception):
    pass


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def capture_select(monkeypatch):
    """Return a function from a command line to the rows and options of `select`, or its error."""

    def select(_, data, **options):
        raise SelectCalled(
            read_rows(data, arity=Arity(1, 1) if "teacher" in options else None), options
        )

    def run(line):
        monkeypatch.setattr(command, "select", select)
        try:
            return run_cli(f"select {line}").output
        except SelectCalled as called:
            return called.args

    return run


def list_rows(rows):
    """Return (inputs, label) for each row, in the original order."""
    actual = {
        int(row): ({name: x[i] for name, x in bucket.inputs.items()}, bucket.y[i].tolist())
        for bucket in rows.buckets
        for i, row in enumerate(bucket.rows)
    }
    return [actual[row] for row in sorted(actual)]


@pytest.fixture
def reviews():
    build_bert().save_pretrained("runs/a")
    build_bert(1).save_pretrained("runs/b")
    build_tokenizer().save_pretrained("runs/a")
    lines = [
        f"{'very ' * (i % 20)}good,café,{['positive', 'Negative'][i % 2]},u{i % 5}"
        for i in range(40)
    ]
    Path("rows.csv").write_text("\n".join(["first,second,label,user", *lines]), "utf-8")


def test_pairs_are_tokenised_and_keep_their_classes_and_groups(reviews, capture_select):
    rows, options = capture_select(
        "runs --data rows.csv --text first --text second --target label --groups user"
    )
    expected = []
    for i in range(40):
        tokens = build_tokenizer()(
            "very " * (i % 20) + "good", "café", truncation=True, max_length=16
        )
        expected.append((tokens["input_ids"], tokens["token_type_ids"], i % 2, i % 5))
    actual = [
        (
            *(
                x[name][x["attention_mask"] == 1].tolist()
                for name in ("input_ids", "token_type_ids")
            ),
            y,
            group,
        )
        for (x, y), group in zip(list_rows(rows), options["groups"], strict=True)
    ]
    assert sorted(actual) == sorted(expected)


def test_sentences_are_saved_with_the_tokenizer_that_read_them(reviews):
    run = run_cli(
        "select runs/b --tokenizer runs/a --data rows.csv --text first --target label --out best"
    )
    assert run.exit_code == 0, run.output
    assert transformers.AutoTokenizer.from_pretrained("best")("good")["input_ids"] == [2, 5, 3]
    assert run_cli("prune best --method magnitude --sparsity 0.5 --out pruned").exit_code == 0
    assert (
        "1 of 1 ready" in run_cli("check pruned --data rows.csv --text first --target label").output
    )


def test_a_model_without_segments_is_given_none(reviews, capture_select):
    config = transformers.DistilBertConfig(vocab_size=10, dim=8, n_layers=1, n_heads=2)
    transformers.DistilBertForSequenceClassification(config).save_pretrained("distil")
    arguments = "--data rows.csv --text first --target label --classes positive,negative"
    rows, _ = capture_select(f"distil --tokenizer runs/a {arguments}")
    assert rows.buckets[0].inputs.keys() == {"input_ids", "attention_mask"}
    assert "token_type_ids" in capture_select(f"distil runs/a {arguments}")[0].buckets[0].inputs


def test_candidates_that_disagree_on_the_rows_are_named(reviews, capture_select):
    arguments = "--data rows.csv --text first --target label"
    assert "pass --tokenizer" in capture_select(f"runs/b {arguments}")
    assert "holds the candidates" in capture_select(f"runs {arguments} --out runs/best")
    build_tokenizer([*VOCABULARY[:5], *VOCABULARY[:4:-1]]).save_pretrained("runs/b")
    assert "prepare these rows differently" in capture_select(f"runs {arguments}")
    config = json.loads(Path("runs/b/config.json").read_text())
    config["id2label"] = {0: "NEGATIVE", 1: "POSITIVE"}
    Path("runs/b/config.json").write_text(json.dumps(config))
    assert "name their classes differently" in capture_select(f"runs {arguments}")


def flatten_pixels(image):
    return np.asarray(image.resize((2, 2)), np.float32).flatten()


def build_pixel_model():
    return nn.Linear(12, 2)


IMAGE_ARGUMENTS = (
    f"net.pt --model {__name__}:build_pixel_model --transform {__name__}:flatten_pixels "
    "--data photos"
)


@pytest.fixture
def photos():
    """Each image has one gray level, which identifies its row."""
    torch.save(build_pixel_model().state_dict(), "net.pt")
    images = {
        "cat/a.png": Image.new("RGB", (9, 7), (10, 10, 10)),
        "cat/b.PNG": Image.new("I;16", (5, 5), 20 * 257),
        "dog/c.bmp": Image.new("L", (8, 8), 30),
        "dog/more/d.png": Image.new("RGBA", (8, 8), (40, 40, 40, 255)),
    }
    for name, image in images.items():
        (path := Path("photos", name)).parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    Path("photos/cat/._a.png").write_text("left by a Mac")


def get_gray_levels(rows):
    return [(round(float(x[0].mean())), y) for x, y in list_rows(rows)]


def test_directories_are_classes_in_sorted_order_unless_named(photos, capture_select):
    assert get_gray_levels(capture_select(IMAGE_ARGUMENTS)[0]) == [
        (10, 0),
        (20, 0),
        (30, 1),
        (40, 1),
    ]
    assert get_gray_levels(capture_select(f"{IMAGE_ARGUMENTS} --classes Dog,cat")[0]) == [
        (10, 1),
        (20, 1),
        (30, 0),
        (40, 0),
    ]
    assert get_gray_levels(capture_select(f"{IMAGE_ARGUMENTS} --unlabelled --teacher net.pt")[0])[
        0
    ] == (10, [])
    os.renames("photos/dog/more", "photos/fox")
    assert "a directory of images for each of the model's 2 classes" in capture_select(
        IMAGE_ARGUMENTS
    )


@pytest.mark.parametrize(
    "names", [("c.bmp", "a.png"), ("c", "a"), (r"dog\c.bmp", "photos/cat/a.png")]
)
def test_a_csv_labels_the_images_that_it_lists(photos, capture_select, names):
    Path("photos/labels.csv").write_text(f"by;label;file\nAnn;0;{names[0]}\nBo;1;{names[1]}\n")
    assert get_gray_levels(capture_select(f"{IMAGE_ARGUMENTS} --target label")[0]) == [
        (30, [0]),
        (10, [1]),
    ]
    os.remove("photos/cat/a.png")
    assert "line 3, column 'file': no images are named" in capture_select(
        f"{IMAGE_ARGUMENTS} --target label"
    )


def test_images_take_the_models_own_preprocessing_and_classes(photos, capture_select):
    build_vit().save_pretrained("vit")
    assert "pass --transform" in capture_select("vit --data photos")
    Path("vit/preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "ViTImageProcessor", "size": 8})
    )
    x, y = list_rows(capture_select("vit --data photos")[0])[0]
    torch.testing.assert_close(x[0], torch.full((3, 8, 8), 10 / 127.5 - 1))
    assert y == 1


def test_a_photo_is_turned_upright(photos, capture_select):
    image, tags = Image.fromarray(np.uint8([[0, 0], [200, 200]])), Image.Exif()
    tags[0x0112] = 3  # upside down
    image.save("photos/cat/a.png", exif=tags)
    assert list_rows(capture_select(IMAGE_ARGUMENTS)[0])[0][0][0].tolist() == [200] * 6 + [0] * 6


def test_image_errors_name_the_file_or_the_extra(photos, capture_select, monkeypatch):
    Path("photos/dog/c.bmp").write_bytes(b"BM")
    assert "c.bmp cannot be read as an image" in capture_select(IMAGE_ARGUMENTS)
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "pip install Pillow" in capture_select(IMAGE_ARGUMENTS)


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)

    def forward(self, features, mask=None):
        return super().forward(features if mask is None else features * mask)


def test_further_arrays_go_to_the_arguments_of_their_name(capture_select):
    torch.save((model := Masked()).state_dict(), "net.pt")
    x, mask = torch.randn(6, 3), torch.rand(6, 3)
    np.savez("rows.npz", x=x, mask=mask, y=x[:, 0], names=list("abc"), shop=list("aabbcc"))
    arguments = f"net.pt --model {__name__}:Masked --data rows.npz"
    rows, options = capture_select(f"{arguments} --groups shop --class-weight 1,2.5")
    assert torch.equal(call_model(model, rows.buckets[0].inputs), model(x, mask))
    assert (options["groups"].tolist(), options["class_weight"]) == ([0, 0, 1, 1, 2, 2], [1, 2.5])
    assert "holds the candidates" in capture_select(f"{arguments} --out .")


def test_a_pickled_module_needs_trust(capture_select):
    torch.save(Masked(), "net.pt")
    np.savez("rows.npz", x=np.ones((6, 3)), y=np.ones(6))
    assert "--trust" in capture_select("net.pt --data rows.npz")
    assert len(capture_select("net.pt --data rows.npz --trust")[0]) == 6


def test_a_tokenizer_that_pads_on_the_left_adds_no_padding(reviews, capture_select):
    transformers.AutoTokenizer.from_pretrained("runs/a", padding_side="left").save_pretrained(
        "runs/a"
    )
    rows, _ = capture_select("runs --data rows.csv --text first --target label")
    assert all(bucket.inputs["attention_mask"].all() for bucket in rows.buckets)


@pytest.mark.parametrize(("model_type", "expected"), [("roberta", 12), ("gpt2", 13)])
def test_texts_are_truncated_to_the_positions_that_the_model_has(
    reviews, capture_select, model_type, expected
):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    tokens = {
        "vocab_size": len(VOCABULARY),
        "pad_token_id": 0,
        "bos_token_id": 2,
        "eos_token_id": 3,
    }
    config = transformers.AutoConfig.for_model(
        model_type, max_position_embeddings=13, **sizes, **tokens
    )
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained("runs/c")
    rows, _ = capture_select("runs --data rows.csv --text first --target label")
    assert max(bucket.inputs["input_ids"].shape[1] for bucket in rows.buckets) == expected


def test_a_timm_directory_gives_the_preprocessing_and_the_classes(
    photos, capture_select, monkeypatch
):
    def create_transform(mean):
        return lambda image: flatten_pixels(image) - mean

    data = types.SimpleNamespace(
        create_transform=create_transform, resolve_data_config=lambda cfg: {"mean": cfg["mean"]}
    )
    monkeypatch.setitem(sys.modules, "timm.data", data)
    config = {"pretrained_cfg": {"mean": 5}, "label_names": ["dog", "cat"]}
    Path("config.json").write_text(json.dumps(config))
    model = f"net.pt --model {__name__}:build_pixel_model"
    assert get_gray_levels(capture_select(f"{model} --data photos")[0]) == [
        (5, 1),
        (15, 1),
        (25, 0),
        (35, 0),
    ]
    assert run_cli(f"prune {model} --method magnitude --sparsity 0.5 --out pruned").exit_code == 0
    assert [json.loads(p.read_text()) for p in Path("pruned").glob("*/config.json")] == [config]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("alpha.png", np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255]]]), [255, 0]),
        ("gray_alpha.png", np.uint8([[[0, 0], [90, 255]]]), [255, 90]),
        ("unit.tif", np.float32([[0.2, 1.01]]), [51, 255]),
        ("float.tif", np.float32([[10, 200]]), [10, 200]),
        ("signed.tif", np.float32([[-1, 1]]), [0, 255]),
        ("bytes.tif", np.int32([[10, 200]]), [10, 200]),
        ("words.tif", np.int32([[2570, 51400]]), [10, 200]),
        ("dark.tif", np.uint16([[0, 200]]), [0, 1]),
    ],
)
def test_transparent_and_deep_images_keep_their_content(name, values, expected):
    Image.fromarray(values).save(name)
    assert decode_image(Path(name), np.array)[0, :, 0].tolist() == expected


def test_class_directories_may_count_from_one(photos, capture_select):
    os.rename("photos/cat", "photos/1")
    os.rename("photos/dog", "photos/2")
    assert get_gray_levels(capture_select(IMAGE_ARGUMENTS)[0]) == [
        (10, 0),
        (20, 0),
        (30, 1),
        (40, 1),
    ]
    os.rename("photos/2", "photos/10")
    os.rename("photos/1", "photos/9")
    assert "with --classes" in capture_select(IMAGE_ARGUMENTS)
    assert get_gray_levels(capture_select(f"{IMAGE_ARGUMENTS} --classes 9,10")[0]) == [
        (30, 1),
        (40, 1),
        (10, 0),
        (20, 0),
    ]
