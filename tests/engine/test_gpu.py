"""The tuned path. The tests that need a GPU are skipped without one; the rest force that path onto the CPU."""

import subprocess
import sys

import pytest
import torch
from helpers import ATTACKS, Wrapped, grey_images, linear

import advlib
from advlib._engine import acceleration
from advlib.attacks.descent import length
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
def test_compiled_training_and_attacks_agree_with_plain_ones(tuned, monkeypatch, device, digits):
    images, labels = (each.to(device) for each in digits)
    monkeypatch.setattr(acceleration, "COMPILE_AFTER", 0)
    assert acceleration._can_compile(images.device)
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    model = advlib.build_model("tiny_plain", channels=1, device=device)
    advlib.train(model, images, labels, epochs=8, batch_size=50, sam_radius=0.05)
    compiled = advlib.min_perturbation(model, images[:100]).distance
    # One for training, and one for each power of two from 128 to 1,024 that the search's rivals come to.
    assert 2 <= graphs["unique_graphs"] - before <= 5

    monkeypatch.setenv("ADVLIB_TUNED", "0")
    assert (advlib.logits(model, images).argmax(1) == labels).float().mean() > 0.9
    assert (compiled / advlib.min_perturbation(model, images[:100]).distance).mean() == pytest.approx(1, abs=0.005)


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
    assert main(["run", "--set=device=cuda", "--set=a.attacked_seeds=1", f"--out={tmp_path}"]) == 0
