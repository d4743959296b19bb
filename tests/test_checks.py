import pytest
import torch
from torch import nn

import advlib
from advlib import InputError


def test_the_hint_for_a_table_works():
    table, model = torch.rand(5, 20), nn.Sequential(nn.Flatten(), nn.Linear(20, 2))
    with pytest.raises(InputError, match=r"images\[:, None, None\]"):
        advlib.pgd(model, table, eps=0.1)
    assert advlib.pgd(model, table[:, None, None], eps=0.1, steps=1).images.shape == (5, 1, 1, 20)
