"""Models that are random, change themselves, return several things, or are compiled."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from helpers import ATTACKS, Wrapped, grey_images, linear
from torch import nn
from torch.utils.checkpoint import checkpoint

import advlib
from advlib import InputError
from advlib._engine.folding import folded
from advlib._engine.seeds import generator, seeded
from advlib._engine.state import Snapshot

IMAGES = grey_images(8)
LABELS = torch.arange(8) % 2
ENTRY_POINTS = {
    "fgsm": lambda model: advlib.fgsm(model, IMAGES, eps=0),
    "fmn": lambda model: advlib.fmn(model, IMAGES, steps=3),
    "logits": lambda model: advlib.logits(model, IMAGES),
    "features": lambda model: advlib.features(model, IMAGES),
    "match_features": lambda model: advlib.match_features(model, IMAGES, IMAGES.flip(0), steps=1),
    "audit": lambda model: advlib.audit(model, IMAGES),
    "sibling": lambda model: advlib.audit(linear(seed=5), IMAGES, ensemble=[model]),
    "member": lambda model: advlib.pgd(linear(), IMAGES, LABELS, eps=0.1, targets=1 - LABELS, ensemble=[model]),
}
every_entry_point = pytest.mark.parametrize("run", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


def flipping(draw):
    return Wrapped(linear(), before=lambda x: x.flip(3) if draw() < 0.5 else x)


def with_own_generator():
    own = generator(0)
    model = flipping(lambda: torch.rand((), generator=own))
    model.generator = own
    return model


@every_entry_point
@pytest.mark.parametrize(
    "model", [*map(flipping, (partial(torch.rand, ()), random.random, np.random.rand)), with_own_generator()]
)
def test_a_model_that_is_only_sometimes_random_is_always_refused(run, model):
    for _ in range(10):
        with pytest.raises(InputError, match="different logits for the same image"):
            run(model)


def test_a_model_that_draws_numbers_without_using_them_is_accepted():
    model = flipping(lambda: torch.rand(()) + 1)
    assert torch.equal(*(advlib.fgsm(each, IMAGES, eps=0.1).images for each in (model, linear())))


def assert_unchanged(model, before):
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_a_quantisation_aware_model_is_left_alone_and_its_observers_are_named():
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(quantization.QuantStub(), linear())
    model.qconfig = quantization.get_default_qat_qconfig()
    model = quantization.prepare_qat(model).eval()
    for _ in range(2):  # before its observers have seen an image, and after
        before = copy.deepcopy(model)
        advlib.logits(model, IMAGES)
        with pytest.raises(InputError, match=r"changes its own .*disable_observer"):
            advlib.fgsm(model, IMAGES, eps=0.1)
        assert_unchanged(model, before)
        model(IMAGES)
    model.apply(quantization.disable_observer)
    assert advlib.fgsm(model, IMAGES, eps=0.1).success.all()


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.calls = linear(), 0
        self.register_buffer("in_place", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))

    def forward(self, x):
        self.model[1].weight.data.clamp_(-1, 1)
        self.in_place += 1
        self.replaced, self.calls, self.latest = self.replaced + 1, self.calls + 1, x
        return self.model(x)


@every_entry_point
def test_whatever_a_model_does_to_itself_is_undone(run):
    model = Restless()
    for _ in range(2):
        run(model)
        assert_unchanged(model, Restless())
        assert (model.calls, hasattr(model, "latest")) == (0, False)


def test_what_eval_mode_merges_is_taken_apart_again():
    class Merging(nn.Flatten):
        def train(self, mode=True):
            merged.append(not mode)
            return super().train(mode)

    merged = []
    advlib.logits(Merging(), IMAGES)
    assert merged == [True, False]


def test_an_ordinary_models_weights_are_not_copied_again():
    advlib.logits(model := linear(), IMAGES)
    assert Snapshot(model).copies == {}


def test_a_lazy_model_stays_built():
    model = nn.Sequential(nn.Flatten(), nn.LazyLinear(3))
    assert torch.equal(advlib.logits(model, IMAGES), model(IMAGES))


class TwoOutputs(nn.Module):
    def __init__(self, width, classes, arrange, deep=False):
        super().__init__()
        with seeded(0):
            self.body = nn.Sequential(nn.Flatten(), nn.Linear(108, width))
            self.head = nn.Sequential(nn.Linear(width, 7), nn.Linear(7, classes)) if deep else nn.Linear(width, classes)
        self.arrange = arrange

    def forward(self, x):
        features = self.body(x)
        return self.arrange(features, self.head(features))


@every_entry_point
def test_features_before_the_logits_are_refused_everywhere(run):
    with pytest.raises(InputError, match="96 values per image and then 2, and the first look like features"):
        run(TwoOutputs(96, 2, lambda f, z: (f, z)))


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize(("width", "classes"), [(96, 10), (4, 30)])
def test_features_are_told_from_logits_whichever_is_wider(width, classes, deep):
    with pytest.raises(InputError, match="look like features"):
        advlib.logits(TwoOutputs(width, classes, lambda f, z: [f.relu(), z], deep), IMAGES)
    expected = TwoOutputs(width, classes, lambda f, z: z, deep)(IMAGES)
    for arrange in (lambda f, z: (z, f), lambda f, z: (z, z.softmax(1)), lambda f, z: {"features": f, "logits": z}):
        assert torch.equal(advlib.logits(TwoOutputs(width, classes, arrange, deep), IMAGES), expected)


@pytest.mark.parametrize(
    "compiled",
    [
        lambda model: torch.compile(model, backend="aot_eager"),
        lambda model: Wrapped(torch.compile(model, backend="aot_eager")),
    ],
    ids=["whole", "part"],
)
def test_a_compiled_model_is_attacked_like_the_plain_one(compiled):
    with seeded(0):
        plain = nn.Sequential(linear(16), nn.GELU(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)).eval()
    model = compiled(plain)
    model(IMAGES.clone().requires_grad_()).sum().backward()
    for name in ("pgd", "fmn", "jsma"):
        torch.testing.assert_close(*(ATTACKS[name](each, IMAGES).distance for each in (model, plain)))


@pytest.mark.parametrize("count", [8, 12])
def test_an_export_for_one_batch_size_is_told_how_to_take_any(count):
    with pytest.raises(InputError, match=r"dynamic_shapes=\[\{0: torch.export.Dim.AUTO\}\]"):
        advlib.fgsm(torch.export.export(linear(), (IMAGES,)).module(), grey_images(count), eps=0.1)
    fixed = torch.export.export(linear(), (IMAGES,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module()
    assert advlib.fmn(fixed, grey_images(count), steps=30).success.all()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "run",
    [
        *ATTACKS.values(),
        advlib.audit,
        lambda model, x: advlib.match_features(model, x, x, steps=1),
        lambda model, x: advlib.train(model, x, LABELS, epochs=1, adversary={"eps": 0.1}),
    ],
)
@pytest.mark.parametrize(
    ("before", "fix"),
    [
        (lambda x: checkpoint(torch.sin, x, use_reentrant=True), "pass use_reentrant=False"),
        (lambda x: torch.from_numpy(x.numpy()), "with torch operations"),
        (lambda x: x.sigmoid().mul_(1.0), "replace its in-place operations"),
    ],
)
def test_a_model_that_cannot_be_differentiated_is_told_the_fix(run, before, fix):
    with pytest.raises(InputError, match=fix):
        run(Wrapped(linear(), before=before), IMAGES)


@pytest.mark.parametrize("after", [lambda z: z, lambda z: z[:, 0]])
def test_the_fix_for_one_logit_keeps_its_probability(after):
    model = Wrapped(linear(1), after=after)
    with pytest.raises(InputError, match=r"return torch\.nn\.functional\.pad") as error:
        advlib.logits(model, IMAGES)
    fix = str(error.value).split("; return ")[1].split(", which")[0]
    fixed = Wrapped(model, after=lambda z: eval(fix, {"torch": torch, "z": z}))
    torch.testing.assert_close(advlib.logits(fixed, IMAGES).softmax(1)[:, 1], model(IMAGES).flatten().sigmoid())


def test_a_transformer_at_the_wrong_size_names_the_right_one():
    with pytest.raises(InputError, match="resize the images to 12 pixels"):
        advlib.logits(torchvision.models.VisionTransformer(12, 3, 1, 1, 8, 8), IMAGES)


def test_a_model_whose_copy_shares_its_layers_is_not_folded():
    class Sharing(nn.Sequential):
        def __deepcopy__(self, memo):
            return Sharing(*self)

    model = Sharing(advlib.build_model("tiny_plain")).eval()
    assert folded(model, IMAGES) is model
    assert any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())
