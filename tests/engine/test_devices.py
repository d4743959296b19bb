"""Placement on a pretend accelerator, and the checks that guard the fast paths."""

import copy
import inspect
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ATTACKS, TINY, Wrapped, grey_images, linear
from pretend_device import DEVICE, pretend_device
from released import KINDS
from torch import nn

import advlib
from advlib._engine import acceleration, agreement, devices, folding, inference
from advlib.experiments import SetupA, jobs
from advlib.experiments.jobs import common, costs
from advlib.experiments.profile_files import load_profiles
from advlib.running.batch import Batch
from advlib.running.cells import variables_after
from advlib.store import Store


@pytest.fixture
def device():
    with pretend_device() as rules:
        yield DEVICE
    assert rules.operations
    assert not rules.refused, "\n".join(sorted(rules.refused))


@pytest.mark.parametrize(
    ("slip", "reason"),
    [
        (lambda there: there + torch.ones(3), "two devices"),
        (lambda there: torch.cat([torch.ones(3), there[1:].clone()]), "two devices"),
        (lambda there: torch.ones(3)[there > 0], "indices on the device"),
        (lambda there: there.double(), "float64"),
        (lambda there: torch.zeros(1, dtype=torch.float64).to(there.device), "float64"),
        (lambda there: copy.deepcopy(there).numpy(), "NumPy"),
        (lambda there: nn.Linear(3, 3).to(there.device)(there.cpu()), "two devices"),
        (lambda there: there.cpu().double().numpy() + there[torch.arange(3)].sum().item(), None),
    ],
)
def test_the_pretend_device_refuses_what_a_real_one_does(slip, reason):
    with pretend_device() as rules:
        slip(torch.ones(3, device="mps"))
    assert [reason in each for each in rules.refused] == ([True] if reason else [])


def calls(model, siblings, x, y, tmp_path):
    """Every public function. The images `x` and the labels `y` may lie on another device than the networks."""
    rounding = Wrapped(model, before=lambda x: (x * 16).round() / 16)
    wanted = torch.stack([y < 5, y > 2])
    detector = lambda **options: advlib.Detector(siblings).fit(x, wanted, epochs=2, **options)  # noqa: E731
    sizes = x.flatten(1)[:, 100:103].T

    def reopened():
        detector().save(tmp_path / "detector.safetensors")
        return advlib.Detector.load(tmp_path / "detector.safetensors", siblings).score(x)

    def weights():
        torch.save({name: each.cpu() for name, each in model.state_dict().items()}, tmp_path / "w.pt")
        (tmp_path / "net.py").write_text('import advlib\nbuild = lambda: advlib.build_model("tiny_plain", channels=1)')
        advlib.load_weights(model, tmp_path / "w.pt")
        return advlib.logits(advlib.load_model(f"{tmp_path / 'net.py'}:build", tmp_path / "w.pt").model, x)

    recipe = {"sam_radius": 0.1, "adversary": {"steps": 1}, "muon_rate": 0.1, "label_smoothing": 0.1}
    augmentation = advlib.Augmentation(shift=1, flip=True, degrees=8, jitter=0.1)
    return [
        *(partial(attack, model, x[:4], y[:4]) for attack in ATTACKS.values()),
        *(partial(attack, model, x[:4], targets=(y[:4] + 1) % 10) for attack in ATTACKS.values()),
        lambda: advlib.pgd(model, x, eps=sizes[0] / 9, targets=y, steps=9, ensemble=siblings, stop_early=True),
        lambda: advlib.fmn(model, x, steps=3, gradients_from=siblings),
        lambda: advlib.robust_accuracy(model, x, y, eps=sizes[0, :3].div(9).add(0.05)),
        lambda: advlib.robust_accuracy(rounding, x[:2], eps=2, norm="l2"),
        lambda: advlib.robust_accuracy(Wrapped(model, after=torch.tanh), x, eps=0.05),
        lambda: (advlib.logits(model, x), advlib.features(model, x), advlib.confidence(siblings, x)),
        lambda: advlib.js_distance(x[:, 0].softmax(2), x[:, 0].flip(0).softmax(2)),
        lambda: advlib.JSDelta(siblings, x, y)(x, y, x.flip(0), y.roll(1).where(y.roll(1) != y, y.max())),
        lambda: advlib.setting_labels(sizes[:2], sizes[2], kind="robust", threshold=0.5),
        lambda: advlib.augment(x, augmentation),
        lambda: advlib.train(advlib.build_model("whitened_plain", channels=1), x, y, epochs=1, **recipe),
        lambda: advlib.match_features(model, x, x.flip(0), steps=2),
        lambda: (detector(tune=False).score(x), reopened()),
        weights,
        lambda: advlib.audit(model, x, y, ensemble=siblings, export=tmp_path / "files").save(tmp_path / "one"),
        lambda: advlib.audit({"a": model, "b": siblings[0]}, x, norm="l2").save(tmp_path / "two"),
        lambda: (advlib.load_dataset("digits", "test", device=x.device), advlib.start()),
    ]


@pytest.mark.parametrize("home", ["cpu", "mps"])
def test_every_public_function_keeps_its_devices_apart(digit_models, digits, device, home, tmp_path, monkeypatch):
    monkeypatch.setattr("advlib.attacks.gradient_free.QUERIES", 20)
    model, *siblings = (copy.deepcopy(each).to(device) for each in digit_models)
    x, y = (each[:30].to(home) for each in digits)
    for call in calls(model, siblings, x, y, tmp_path):
        result = call()
        if isinstance(result, advlib.AttackResult):
            assert {each.device.type for each in vars(result).values()} == {home}
    used = inspect.getsource(calls) + repr(ATTACKS)
    assert {name for name in advlib.__all__ if name not in used} <= {
        "InputError",
        "Recipe",
        "Run",
        "RobustAccuracy",
        "AttackResult",
    }


SMALLER = [
    *TINY,
    "a={ensemble_size: 2, train_images: 300, fmn_steps: 2, fmn_images: 10, draws: 2, resemblance_images: 20}",
    "a={matching: {steps: 2}, relabelling: {steps: 2}, adversary: {steps: 1}, sharpness_eps: 96/255}",
    "b={validation_images: 60, strong_images: 40, steps: 2, active: {seeds: 2, fractions: 0.5, test_images: 20}}",
    "b={carlini_wagner: {steps: 3, searches: 1}, lbfgs: {steps: 2, searches: 1}, jsma_fraction: 0.05}",
]


def nearest(model, images, labels):
    return advlib.min_perturbation(model, images, labels, steps=2)


def small_net(channels, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(256 * channels, classes))


@pytest.mark.slow
def test_every_kind_of_job_and_every_notebook_keeps_its_devices_apart(device, tmp_path, monkeypatch):
    monkeypatch.setenv("ADVLIB_CACHE", str(tmp_path / "store"))
    monkeypatch.setattr("advlib.attacks.gradient_free.QUERIES", 20)
    batch = Batch([], "demo", SMALLER)
    assert batch.store.device == device
    batch.dry_run()
    for node in batch.nodes:
        batch.store.ensure(node)
    for step in batch.steps:
        assert isinstance(variables_after(step.notebook.cells, step.source)["run"], advlib.Run)

    images, labels = advlib.load_dataset("digits", "test")
    np.savez(tmp_path / "own.npz", images=images.cpu(), labels=labels.cpu())
    data = SetupA(load_profiles("demo", [f"dataset={tmp_path / 'own.npz'}"])[0]).images("test", 50)
    fitted = jobs.FitOwn(data, small_net, advlib.Recipe(epochs=3), seed=0)
    torch.save({name: each.cpu() for name, each in Store().get(fitted).state_dict().items()}, tmp_path / "w.pt")
    given = jobs.Given(small_net, tmp_path / "w.pt", data)
    own = [data, fitted, given, jobs.OwnDistances(given, data, nearest)]
    own.append(jobs.Attack(given, data, "other class", 0.2, 2, 0.1, 0, changing=0.5, function=advlib.bim))
    Store().get_all(own)
    assert {type(job) for job in (*own, *(node.job for node in batch.nodes))} == set(KINDS)


class WrongWhenChannelsLast(torch.autograd.Function):
    """The right values, and in one layout the wrong gradient, as some of torch's GPU kernels have had."""

    @staticmethod
    def forward(context, x):
        context.is_wrong = not x.is_contiguous()
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.flip(1) if context.is_wrong else gradient


@pytest.fixture
def faulty_pooling(monkeypatch):
    plain = nn.AvgPool2d.forward
    monkeypatch.setattr(nn.AvgPool2d, "forward", lambda layer, x: plain(layer, WrongWhenChannelsLast.apply(x)))
    agreement.fastest_layout.cache_clear()
    yield
    agreement.fastest_layout.cache_clear()


def pooling_net():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AvgPool2d(3, 1, 1), nn.Flatten(), nn.Linear(64, 3)
    return nn.Sequential(*layers).eval()


def test_a_sound_device_gets_the_fast_paths():
    model = pooling_net()
    assert folding.folded(model, grey_images(2)) is not model
    assert not advlib.build_model("tiny_plain").body[1][0].weight.is_contiguous()


def test_no_layout_is_used_that_changes_the_gradients(faulty_pooling):
    model, built = pooling_net(), advlib.build_model("tiny_plain")
    assert folding.folded(model, grey_images(2)) is model
    built.body.register_forward_hook(lambda _, inputs, output: layouts.append(output.is_contiguous()))
    layouts = []
    built(torch.rand(2, 3, 32, 32))
    assert layouts == [True]


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_compiled_step_is_used_only_if_it_agrees_and_asks_for_no_weights_gradient(is_sound, monkeypatch):
    def compiled(model, x):
        frozen.append(not any(weight.requires_grad for weight in model.parameters()))
        return model(x if is_sound else 2 * x.detach() - x)

    model, frozen = linear(), []
    expected = advlib.bim(model, grey_images(), eps=0.1, steps=4).images
    monkeypatch.setenv("ADVLIB_TUNED", "1")
    monkeypatch.setattr(acceleration, "COMPILE_AFTER", 0)
    monkeypatch.setattr(acceleration, "_can_compile", lambda device: True)
    monkeypatch.setattr(acceleration, "_compiled", lambda call: compiled)
    assert advlib.bim(model, grey_images(), eps=0.1, steps=4).images.equal(expected)
    assert frozen == [True] * (5 if is_sound else 1)
    assert model[1].weight.requires_grad


def test_without_a_compiler_compilation_is_tried_once(monkeypatch):
    tries = []
    monkeypatch.setenv("ADVLIB_TUNED", "1")
    monkeypatch.setattr(acceleration, "COMPILE_AFTER", 0)
    monkeypatch.setattr(acceleration, "_can_compile", acceleration.cache(acceleration._can_compile.__wrapped__))
    monkeypatch.setattr(torch, "compile", lambda function: tries.append(function) or 1 / 0)
    for _ in range(2):
        assert advlib.bim(linear(), grey_images(), eps=0.1, steps=4).success.all()
    assert len(tries) == 1


def test_a_card_that_this_torch_has_no_kernels_for_is_passed_over(monkeypatch):
    def no_kernel(name):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nAdvice.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_runs_a_kernel", no_kernel)
    with pytest.warns(UserWarning, match="cuda device cannot be used .*no kernel image"):
        assert devices._best_device.__wrapped__() == "cpu"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("MPS backend out of memory (MPS allocated: 9 GB)", True),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.", True),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", False),
    ],
)
def test_every_library_has_its_own_words_for_a_lack_of_memory(message, expected):
    assert devices.is_out_of_memory(RuntimeError(message)) == expected


def test_a_network_is_timed_at_its_own_batch_size_and_the_memory_is_given_back(device, monkeypatch):
    events = []
    monkeypatch.setattr(common, "_TIMED", {})
    monkeypatch.setattr(costs, "run_epochs", lambda model, images, *_: events.append(len(images)) or range(2))
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: events.append("freed"))
    jobs.Fit(jobs.Images("cifar10", "train"), "tiny_plain", advlib.Recipe(batch_size=16), 0).estimate_cost(device)
    assert events == [16, "freed"]


def test_an_audit_folds_each_model_once_and_fills_an_accelerator(monkeypatch):
    folds = []
    monkeypatch.setattr(inference, "folded", lambda model, probe: folds.append(model) or model)
    monkeypatch.setattr("advlib.auditing.search.values_at_once", lambda device: 108 * 2)
    model, sibling = linear(), linear(seed=1)
    advlib.audit(model, grey_images(), ensemble=[sibling])
    assert folds == [model, sibling]
    assert devices.default_batch_size(3 * 224 * 224, torch.device("cuda")) > 100
