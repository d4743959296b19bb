"""A hub model sees what its own processor or timm transform would give it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import advlib
from advlib import InputError
from advlib.data.image_files import ImageFiles
from advlib.models.class_names import match_classes
from advlib.models.preprocessing import measure
from advlib.running.cli import main

hub = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")

SQUARE, SHORT = {"height": 32, "width": 32}, {"shortest_edge": 32}
PROCESSORS = {
    "ViT": {"size": SQUARE, "image_mean": [0.1, 0.2, 0.3]},
    "DeiT": {"size": {"height": 37, "width": 37}, "crop_size": SQUARE},
    "MobileViT": {"size": {"shortest_edge": 28}, "crop_size": SQUARE},
    "ConvNext": {"size": SHORT},
    "EfficientNet": {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5, "resample": 0},
    "PoolFormer": {"size": SHORT, "crop_size": SQUARE},
    "Levit": {"size": SHORT, "crop_size": SQUARE},
    "CLIP": {"size": SHORT, "crop_size": SQUARE, "do_rescale": False},
    "Beit": {"size": {"height": 24, "width": 40}, "do_normalize": False},
}


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for width, height in ((70, 45), (20, 51), (32, 32)):
        pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        Image.fromarray(pixels).save(f"photos/{width}.png")
    return sorted(Path("photos").iterdir())


def save(processor, folder="saved", names=("cat", "dog"), channels=3):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic", "num_channels": channels}
    model = hub.ResNetForImageClassification(hub.ResNetConfig(**sizes, id2label=dict(enumerate(names)))).eval()
    for each in (model, processor):
        each.save_pretrained(folder)
    return model


def received(loaded, images):
    """What reaches the network itself."""
    seen = []
    with loaded.model.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        loaded.model(images)
    return seen[0]


def read(loaded, photos, channels=3):
    files = ImageFiles.of(photos, loaded.side, loaded.resize)
    return ImageFiles(photos, files.size, channels, loaded.resize)[:]


@pytest.mark.parametrize("kind", PROCESSORS)
def test_the_network_gets_what_its_processor_gives(kind, photos):
    save(processor := getattr(hub, f"{kind}ImageProcessor")(**PROCESSORS[kind]))
    loaded = advlib.load_model("saved")
    expected = processor(images=[Image.open(path) for path in photos], return_tensors="pt").pixel_values
    torch.testing.assert_close(received(loaded, read(loaded, photos)), expected, rtol=1e-5, atol=1e-4)
    assert (loaded.class_names, loaded.side) == (["cat", "dog"], None if kind == "Beit" else 32)


def test_mobilevit_gets_blue_green_red():
    save(hub.MobileViTImageProcessor())
    pixel = torch.tensor([204, 102, 51]).view(1, 3, 1, 1).expand(1, 3, 8, 8) / 255
    assert received(advlib.load_model("saved"), pixel)[0, :, 0, 0].tolist() == pytest.approx([0.2, 0.4, 0.8])


def test_a_grey_model_gets_what_its_processor_gives(photos):
    save(processor := hub.ViTImageProcessor(size=SQUARE, image_mean=[0.3], image_std=[0.2]), channels=1)
    loaded = advlib.load_model("saved")
    expected = processor(images=[Image.open(path).convert("L") for path in photos], return_tensors="pt").pixel_values
    torch.testing.assert_close(received(loaded, read(loaded, photos, channels=1)), expected)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_the_network_gets_what_its_timm_transform_gives(crop_mode, photos):
    settings = {"input_size": (3, 32, 32), "crop_pct": 0.9, "crop_mode": crop_mode, "interpolation": "bilinear"}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=settings, num_classes=1000)
    names = [f"bird {number}" for number in range(1000)]  # as many as ImageNet has
    timm.models._hub.save_for_hf(model, "saved", model_config={"label_names": names}, safe_serialization=True)
    assert json.loads(Path("saved/config.json").read_text())["pretrained_cfg"]["crop_mode"] == crop_mode
    loaded, transform = (
        advlib.load_model("saved"),
        timm.data.create_transform(**timm.data.resolve_data_config(model=model)),
    )
    expected = torch.stack([transform(Image.open(path)) for path in photos])
    assert torch.equal(received(loaded, read(loaded, photos)), expected)
    assert (loaded.class_names, loaded.side) == (names, 32)


def test_a_timm_model_for_imagenet_gets_its_names(monkeypatch):
    model = timm.create_model("test_resnet")
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: model)
    assert advlib.load_model("timm/test_resnet").class_names[1] == "goldfish, Carassius auratus, n01443537"


def test_the_command_uses_the_models_own_preprocessing(photos):
    model = save(processor := hub.DeiTImageProcessor(**PROCESSORS["DeiT"]))
    assert main(["audit", "saved", "photos"]) == 0
    expected = model(**processor(images=[Image.open(path) for path in photos], return_tensors="pt")).logits
    confidence = pd.read_csv("audit/samples.csv").confidence.tolist()
    assert confidence == pytest.approx(expected.softmax(1).amax(1).tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.flatten(1), "patches or tokens"),
        (lambda x: x**2, "more to a pixel"),
        (lambda x: x.mean(0).expand_as(x), "each colour channel on its own"),
        (lambda x: x + 0.1 * x.flip(0), "more to a pixel"),
        (lambda x: x + 0.01 * x.std((1, 2), keepdim=True), "no 8-bit image"),
    ],
)
def test_preprocessing_that_cannot_be_matched_is_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        measure("net", lambda image: change(torch.tensor(np.array(image)).permute(2, 0, 1) / 255), 3, None, None)


def test_a_processor_without_one_size_is_refused():
    save(hub.CLIPImageProcessor(size=SHORT, do_center_crop=False))
    with pytest.raises(InputError, match="gives images of different sizes"):
        advlib.load_model("saved")


def test_synsets_name_imagenets_classes_only_in_imagenets_order():
    info = timm.data.ImageNetInfo()
    names = [info.index_to_description(index) for index in range(1000)]
    save(hub.ViTImageProcessor(size=SQUARE), "usual", names)
    save(hub.ViTImageProcessor(size=SQUARE), "swapped", [names[1], names[0], *names[2:]])
    found = match_classes(["n01440764", "n03888257"], advlib.load_model("usual").class_names, 1000)
    assert list(found.values()) == [0, 701]
    with pytest.raises(InputError, match="none of the model's classes"):
        match_classes(["n01440764"], advlib.load_model("swapped").class_names, 1000)


def test_a_windows_path_is_a_folder_and_no_factory():
    with pytest.raises(InputError, match="no saved model at"):
        advlib.load_model(r"Q:\models\vit")
    folder = str(Path("vit").absolute()) if Path.cwd().drive else r"C:\models\vit"
    save(hub.ViTImageProcessor(size=SQUARE), folder)
    assert advlib.load_model(folder).class_names == ["cat", "dog"]


def test_a_vit_on_arrays_of_another_size_is_told_the_fix_that_works(capsys):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32, "patch_size": 8}
    for each in (hub.ViTForImageClassification(hub.ViTConfig(**sizes)), hub.ViTImageProcessor(size=SQUARE)):
        each.save_pretrained("vit")
    np.savez("small.npz", images=np.zeros((2, 3, 16, 16), np.uint8))
    for arguments in (["small.npz"], ["small.npz", "--size=16"], ["photos", "--size=16"]):
        assert main(["audit", "vit", *arguments]) == 1
        assert "resize the images to 32 pixels" in capsys.readouterr().err
    assert main(["audit", "vit", "photos", "--size=32"]) == 0
