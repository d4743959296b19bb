"""The tuned path. The tests that need a GPU are skipped without one; the rest force that path onto the CPU."""

import subprocess
import sys

import pytest
import torch
from helpers import ATTACKS, Wrapped, grey_images, linear
from torch import nn

import advlib
from advlib._engine import acceleration, replay
from advlib.attacks.descent import length
from advlib.models import ARCHITECTURES
from advlib.running.cli import main

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture
def tuned(monkeypatch):
    monkeypatch.setenv("ADVLIB_TUNED", "1")


def trained(device, **recipe):
    model = advlib.build_model("tiny_plain", channels=1, device=device)
    return advlib.train(model, *advlib.load_dataset("digits", "train", device=device), epochs=5, **recipe)


@needs_gpu
@pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_results_come_back_on_the_images_device(attack, home):
    result = attack(linear().cuda(), grey_images().to(home))
    assert {each.device.type for each in vars(result).values()} == {home}
    assert result.success.all()


@pytest.mark.parametrize("device", DEVICES)
def test_mixed_precision_spares_the_first_layer(tuned, device):
    model, seen = advlib.build_model("tiny_plain", device=device), []
    for layer in (model.body[0][0], model.body[1][0]):
        layer.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    output = acceleration.TunedPath(model)(type(model).forward, grey_images().to(device), mixed_precision=True)
    assert [*seen, output.dtype] == [torch.float32, torch.bfloat16, torch.float32]
    assert len(model.body[0][0]._forward_hooks) == 1  # this test's own


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_half_precision_attacks_are_as_strong_and_budgets_exact(tuned, monkeypatch, device, digits):
    model, images = trained(device, mixed_precision=False), digits[0].to(device)
    rates = []
    for mixed in (False, True):
        monkeypatch.setattr(acceleration, "MIXED_PRECISION_ATTACKS", mixed)
        result = advlib.pgd(model, images, eps=0.06, steps=20)
        assert length(result.images - images, "linf").max() <= 0.06
        rates.append(result.success.float().mean().item())
    assert 0.1 < rates[0] < 0.9
    if device == "cuda":  # the condition for MIXED_PRECISION_ATTACKS, which no CPU uses
        assert rates[1] >= rates[0] - 0.003


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_training_and_attacks_agree_with_plain_ones(tuned, replays, monkeypatch, device, digits):
    images, labels = (each.to(device) for each in digits)
    monkeypatch.setattr(acceleration, "COMPILE_AFTER", 0)
    assert acceleration._can_compile(images.device)
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    model = advlib.build_model("tiny_plain", channels=1, device=device)
    advlib.train(model, images, labels, epochs=8, batch_size=50, sam_radius=0.05)
    assert len(replays) == (1 + 80 if device == "cuda" else 0)
    compiled = advlib.min_perturbation(model, images[:100]).distance
    # One for training, and one for each power of two from 128 to 1,024 that the search's rivals come to.
    assert 2 <= graphs["unique_graphs"] - before <= 5

    monkeypatch.setenv("ADVLIB_TUNED", "0")
    assert (advlib.logits(model, images).argmax(1) == labels).float().mean() > 0.9
    assert (compiled / advlib.min_perturbation(model, images[:100]).distance).mean() == pytest.approx(1, abs=0.005)


RECIPES = {
    "augmented": {"augmentation": {"shift": 2, "flip": True, "degrees": 5, "jitter": 0.2}},
    "SAM": {"sam_radius": 0.05},
    "adversarial": {"adversary": {"eps": 0.03, "steps": 2}},
    "Muon": {"muon_rate": 0.05},
    "frozen BatchNorm": {"freeze_batchnorm": True, "learning_rate": 0.01},
    "float32": {"mixed_precision": False},
}


@pytest.fixture
def replays(monkeypatch):
    """Grows by one at each replay of a graph. cuDNN is made to repeat itself."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    calls, original = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(original(graph)))
    return calls


@needs_gpu
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_replayed_training_gives_the_same_weights(replays, monkeypatch, recipe):
    fast = trained("cuda", **recipe)
    assert len(replays) == 2 + 5 * 11  # a check of both sizes of batch, and then every step
    monkeypatch.setattr(replay, "can_replay", lambda model: False)
    torch.testing.assert_close(fast.state_dict(), trained("cuda", **recipe).state_dict(), rtol=0, atol=0)


@needs_gpu
def test_training_goes_on_when_a_graph_does_not_fit(replays, monkeypatch):
    expected, normalise = trained("cuda"), torch.batch_norm

    def limited(*arguments):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError
        return normalise(*arguments)

    monkeypatch.setattr(torch, "batch_norm", limited)
    replays.clear()
    torch.testing.assert_close(trained("cuda").state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert not replays


def test_a_model_whose_output_is_still_held_is_not_replayed():
    model = advlib.build_model("tiny_plain")
    output = model(grey_images())
    assert not replay.can_replay(model)
    del output
    assert replay.can_replay(model)


@needs_gpu
def test_replayed_training_follows_one_whose_output_was_held(replays, digits):
    model, data = advlib.build_model("tiny_plain", channels=1, device="cuda"), [each.cuda() for each in digits]
    output = model(data[0])
    advlib.train(model, *data, epochs=5, batch_size=50)
    assert not replays
    del output
    advlib.train(model, *data, epochs=5, batch_size=50)
    assert len(replays) == 1 + 50


def test_only_known_code_is_replayed():
    with torch.device("meta"):
        for architecture, build in ARCHITECTURES.items():
            assert replay.can_replay(build(3)[0].requires_grad_(False)), architecture
    hooked, patched, watched = (advlib.build_model("tiny_plain") for _ in range(3))
    assert replay.can_replay(hooked)
    hooked.head.register_forward_hook(lambda *_: None)
    patched.head.forward = lambda x: x
    watched.head.weight.register_hook(lambda gradient: gradient)
    for model in (hooked, patched, watched, Wrapped(linear()), nn.BatchNorm2d(3, momentum=None)):
        assert not replay.can_replay(model)


@pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)
def test_the_batch_shrinks_when_memory_runs_out(attack):
    def limited(x):
        if len(x) > (3 if torch.is_grad_enabled() else 7):
            raise torch.OutOfMemoryError
        return x

    shrunk, plain = attack(Wrapped(linear(), before=limited), grey_images()), attack(linear(), grey_images())
    torch.testing.assert_close(shrunk.distance, plain.distance, rtol=5e-3, atol=0)


TF32 = """
import torch
from advlib._engine.devices import without_tf32
from torch.backends import cuda, cudnn

def state():
    return [each.fp32_precision for each in (cudnn.conv, cudnn.rnn, cuda.matmul)]

{}
before = state()
with without_tf32(torch.device("cuda")):
    assert state() == ["ieee"] * 3
    assert not cudnn.allow_tf32 and not cuda.matmul.allow_tf32
assert state() == before
"""


@pytest.mark.parametrize(
    "setting", ["", "torch.set_float32_matmul_precision('high')", "torch.backends.fp32_precision = 'tf32'"]
)
def test_tf32_is_switched_off_and_back_however_it_was_switched_on(setting):
    """Each in a process of its own, since torch's switches cannot all be put back."""
    subprocess.run([sys.executable, "-c", TF32.format(setting)], check=True)


@needs_gpu
@pytest.mark.slow
def test_every_notebook_runs_on_the_gpu(tmp_path):
    assert main(["run", "--set=device=cuda", "--set=a.attacked_seeds=1", "--workers=6", f"--out={tmp_path}"]) == 0
