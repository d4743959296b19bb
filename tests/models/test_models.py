import numpy as np
import pytest
import torch
import torchvision
from helpers import Wrapped, grey_images, linear
from torch import nn

import advlib
from advlib._engine.devices import pick_device
from advlib._engine.folding import folded
from advlib._engine.seeds import generator, seeded
from advlib._engine.stem import Stem, is_stem
from advlib.models import ARCHITECTURES
from advlib.models.full_size import load_imagenet_weights

IMAGES = torch.rand(4, 3, 32, 32, generator=generator(0))


@pytest.mark.parametrize(
    "name", [name for name in ARCHITECTURES if name.startswith(("tiny", "small", "medium", "narrow"))]
)
def test_features_are_the_input_of_the_head(name):
    model = advlib.build_model(name, classes=7).eval()
    torch.testing.assert_close(model.head(advlib.features(model, IMAGES)), model(IMAGES))
    assert model(IMAGES).shape == (4, 7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "classes", "millions"),
    [
        ("resnet18", 10, 11.2),  # 11.7 with ImageNet's stem and 1,000 classes
        ("resnet50", 10, 23.5),  # 25.6 likewise
        ("vgg19", 10, 20.0),  # 143.7 with its three large linear layers
        ("resnext29", 10, 34.4),  # Xie et al., Table 7
        ("densenet121", 1000, 8.0),  # torchvision
        ("densenet190", 10, 25.6),  # Huang et al., Table 2
        ("wrn28", 10, 36.5),  # Zagoruyko and Komodakis, Table 4
    ],
)
def test_full_size_networks_have_their_published_size_and_train(name, classes, millions):
    model = advlib.build_model(name, classes=classes)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6, 1) == millions
    before = [weight.clone() for weight in model.parameters()]
    advlib.train(model, IMAGES, torch.arange(4), epochs=1, schedule="steps", weight_decay=0)
    assert not any(torch.equal(old, new) for old, new in zip(before, model.parameters(), strict=True))


def test_densenet121_takes_torchvisions_weights(monkeypatch):
    model, source = advlib.build_model("densenet121"), torchvision.models.densenet121()
    monkeypatch.setattr("torchvision.models.get_model", lambda name, weights: source)
    load_imagenet_weights(model.body)
    assert torch.equal(model.body[0].conv0.weight, source.features.conv0.weight)


class Net(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        with seeded(0):
            self.conv, self.norm, self.wiring = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), wiring
            self.norm.running_mean.normal_()

    def forward(self, x):
        return self.wiring(self, x)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


@pytest.mark.parametrize(
    ("wiring", "folds"),
    [
        (lambda m, x: m.norm(m.conv(x)).mean((2, 3)), True),
        (lambda m, x: Doubled.apply(m.norm(m.conv(x))).mean((2, 3)), True),
        (lambda m, x: (m.norm(y := m.conv(x)) + y).mean((2, 3)), False),
        (lambda m, x: m.conv(m.norm(m.conv(x))).mean((2, 3)), False),
        (lambda m, x: m.norm(m.conv(x).relu()).mean((2, 3)), False),
        (lambda m, x: m.norm(m.conv(x)).mean((2, 3)) * m.conv.weight.sum(), False),
        (lambda m, x: m.norm(m.conv(x if x.sum() > 0 else -x)).mean((2, 3)), False),
        (lambda m, x: m.norm(m.conv(x)).view(x.size(0), -1), False),
    ],
)
def test_folding_never_changes_the_function_or_its_gradient(wiring, folds):
    model, x = Net(wiring).eval(), IMAGES.clone().requires_grad_()
    twin = folded(model, IMAGES[:2])
    assert isinstance(twin.norm, nn.Identity) == folds
    assert isinstance(model.norm, nn.BatchNorm2d)
    torch.testing.assert_close(twin(x), model(x))
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (twin, model)))


def test_the_device_is_automatic_and_can_be_set(monkeypatch):
    monkeypatch.setenv("ADVLIB_DEVICE", "meta")
    assert (pick_device().type, pick_device("cpu").type) == ("meta", "cpu")
    with pytest.raises(advlib.InputError, match="'gpu' is not available"):
        pick_device("gpu")


def test_features_come_from_the_layer_that_makes_the_logits():
    images, side_head = grey_images(), nn.Linear(2, 2)
    with_side_head = nn.ModuleList([linear(), side_head])
    with_side_head.forward = lambda x: (z := with_side_head[0](x), side_head(z))
    for model in (with_side_head, Wrapped(linear(), after=lambda z: z / 2)):
        assert torch.equal(advlib.features(model, images), images.flatten(1))
    conv_head = nn.Sequential(linear(4), nn.Unflatten(1, (4, 1, 1)), nn.Conv2d(4, 3, 1), nn.Flatten())
    with pytest.raises(advlib.InputError, match=r"No nn\.Linear makes"):
        advlib.features(conv_head, images)


def test_an_exported_model_is_attacked_like_its_source():
    exported = torch.export.export(linear(), (grey_images(),), dynamic_shapes=[{0: torch.export.Dim("n")}]).module()
    assert torch.equal(*(advlib.fgsm(model, grey_images(), eps=0.1).images for model in (exported, linear())))


def test_a_model_that_takes_one_batch_size_only_gives_its_logits():
    images = grey_images(40)
    exported = torch.export.export(linear(), (images,)).module()
    torch.testing.assert_close(advlib.logits(exported, images), linear()(images))


def test_a_stem_works_under_the_models_own_autocast():
    layer = nn.Conv2d(3, 4, 3, 2).requires_grad_(False)
    stem = Stem(layer)
    x = IMAGES.clone().requires_grad_()
    with torch.autocast("cpu"):
        totals = [each(x).sum() for each in (stem, layer)]
    torch.testing.assert_close(*(torch.autograd.grad(total, x)[0] for total in totals), atol=0.02, rtol=0.02)


def test_any_error_of_the_model_is_one_sentence():
    with pytest.raises(advlib.InputError, match=r"shape \(4, 3, 32, 32\) \(ValueError: expected 2D"):
        advlib.logits(nn.BatchNorm1d(3), IMAGES)


@pytest.mark.parametrize("seed", range(25))
def test_the_stem_has_the_gradient_of_its_convolution(seed):
    random = np.random.default_rng(seed)
    channels, stride, (kernel, padding, size) = (
        random.integers(1, 5),
        random.integers(2, 5),
        (tuple(random.integers(low, high, 2).tolist()) for low, high in ((1, 8), (0, 4), (7, 14))),
    )
    with seeded(seed):
        layer = nn.Conv2d(channels, 5, kernel, int(stride), padding if seed else "valid").double().requires_grad_(False)
        x = torch.rand(2, channels, *size, dtype=torch.double, requires_grad=True)
    assert is_stem(layer)
    stem = Stem(layer)
    assert torch.equal(stem(x), layer(x))
    torch.testing.assert_close(*(torch.autograd.grad(each(x).relu_().square().sum(), x)[0] for each in (stem, layer)))


@pytest.mark.parametrize(
    "options", [{"dilation": 2}, {"groups": 3}, {"padding_mode": "reflect"}, {"stride": (2, 1)}, {"stride": 1}]
)
def test_other_convolutions_are_no_stems(options):
    assert not is_stem(nn.Conv2d(3, 6, 3, **{"stride": 2, "padding": 1} | options))


@pytest.mark.parametrize(("channels", "largest"), [(4, 341), (64, 32), (512, 8)])
def test_the_default_batch_on_a_cpu_follows_the_widest_layer(channels, largest):
    sizes = []
    layers = nn.Sequential(nn.Conv2d(3, channels, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    advlib.logits(Wrapped(layers, before=lambda x: sizes.append(len(x)) or x), IMAGES.repeat(100, 1, 1, 1))
    assert max(sizes) == largest
