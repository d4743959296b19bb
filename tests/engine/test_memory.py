"""Peak memory, each case in a process of its own."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")]

SCRIPT = """
import re, torch, advlib
model = advlib.build_model("tiny_plain", classes=100).eval()
images = torch.rand({count}, 3, 32, 32)
{call}
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
"""
MB_PER_IMAGE = 3072 * 4 / 2**20


def peak_mb(call, count):
    script = SCRIPT.format(call=call, count=count)
    return float(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout)


@pytest.mark.parametrize(
    "call",
    [
        "advlib.pgd(model, images, eps=0.03, steps={})",
        "advlib.fmn(model, images, steps={})",
        "advlib.match_features(model, images, images, steps={})",
    ],
)
def test_memory_is_flat_in_steps_and_beyond_inputs_and_results_in_images(call):
    base = peak_mb(call.format(10), 340)
    assert peak_mb(call.format(200), 340) < base + 60
    assert peak_mb(call.format(10), 3400) < base + 60 + 2 * 3060 * MB_PER_IMAGE


def test_the_memory_of_robust_accuracy_follows_the_batch():
    call = "advlib.robust_accuracy(model, images, eps=0.002, batch_size=64)"
    assert peak_mb(call, 1280) < peak_mb(call, 128) + 60 + 2 * 1152 * MB_PER_IMAGE


def test_jsma_with_100_classes_stays_under_4_gb():
    assert peak_mb("assert advlib.jsma(model, images, max_fraction=0.02).images.shape == images.shape", 340) < 4000


def test_an_audit_of_10000_cifar_sized_images_stays_under_3_gb():
    assert peak_mb("assert len(advlib.audit(model, images).table) == 10_000", 10_000) < 3000
