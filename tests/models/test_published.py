"""The published CIFAR-10 ResNets."""

import hashlib

import pytest
import torch

import advlib
from advlib import InputError
from advlib.models import published


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "correct"), [(20, 9173), (32, 9263), (44, 9310), (56, 9339)])
def test_they_score_as_published(depth, correct, real_data, cifar10, monkeypatch):
    monkeypatch.setenv("ADVLIB_DATA", str(real_data))
    monkeypatch.setattr(torch.hub, "download_url_to_file", pytest.fail)
    model, (images, labels) = advlib.load_model(f"published/resnet{depth}").model, cifar10
    assert (advlib.logits(model, images).argmax(1) == labels).sum() == correct


def test_a_download_is_checked_and_kept(tmp_path, monkeypatch):
    """From a folder that stands in for the author's address."""
    (tmp_path / "site").mkdir()
    state = published.PublishedResNet("published/resnet20").state_dict()
    torch.save({"state_dict": {f"module.{name}": each for name, each in state.items()}}, tmp_path / "weights")
    content = (tmp_path / "weights").read_bytes()
    file = tmp_path / "site" / f"resnet20-{hashlib.sha256(content).hexdigest()[:8]}.th"
    monkeypatch.setattr(published, "ADDRESS", file.parent.as_uri())
    monkeypatch.setitem(published.PUBLISHED, "published/resnet20", file.name)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))

    for attempt, message in ((lambda: None, "put it in"), (lambda: file.write_bytes(content[:-1]), "invalid hash")):
        attempt()
        with pytest.raises(InputError, match=message):
            advlib.load_model("published/resnet20")
    file.write_bytes(content)
    advlib.load_model("published/resnet20")
    file.unlink()
    torch.testing.assert_close(advlib.load_model("published/resnet20").model.state_dict(), state)
