"""A first layer that whitens the image's patches, after Keller Jordan's airbench. It lets a CNN learn in few epochs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FITTED_VALUES = 2**21  # of the training images; more would not change the components
FLOOR = 5e-4  # added to each variance, so that a direction in which the images never vary is not blown up


class Whitening(nn.Sequential):
    """A frozen convolution of stride 2 onto the patches' leading principal components and their negatives.

    It is random until `fit_whitening` has shown it the training images.
    """

    is_fitted: Tensor

    def __init__(self, channels: int, outputs: int) -> None:
        size = 3 if 2 * 9 * channels >= outputs else 5  # a patch has only as many components as values
        convolution = nn.Conv2d(channels, outputs, size, stride=2, padding=size // 2)
        convolution.weight.requires_grad_(False)
        super().__init__(convolution, nn.ReLU(inplace=True))
        self.register_buffer("is_fitted", torch.tensor(False))

    def fit(self, images: Tensor) -> None:
        weight, bias = self[0].parameters()
        patches = F.unfold(images.cpu().double(), weight.shape[2], padding=weight.shape[2] // 2, stride=2)
        variances, directions = torch.linalg.eigh(patches.transpose(0, 1).flatten(1).cov())  # in rising order
        leading = (directions / (variances + FLOOR).sqrt()).T[-len(weight) // 2 :]
        weight.copy_(torch.cat([leading, -leading]).view(weight.shape))
        bias.zero_()
        self.is_fitted.fill_(True)


@torch.no_grad()
def fit_whitening(model: nn.Module, images: Tensor) -> None:
    """Fit the `model`'s whitening layer to evenly spaced `images`, unless it has none or was fitted before."""
    for layer in model.modules():
        if isinstance(layer, Whitening) and not layer.is_fitted:
            with layer.register_forward_pre_hook(lambda whitening, inputs: whitening.fit(*inputs)):
                model(images[:: images.numel() // FITTED_VALUES + 1])
