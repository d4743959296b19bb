"""Users' own models: a factory in their code with a weights file, or a name on timm or Hugging Face."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from advlib._engine.user_code import blaming, load_function, name_of, named_by
from advlib.errors import InputError


class Loaded(NamedTuple):
    """A `model`, with what its source says of it: `class_names`, the `side` of its images, and their central `crop`."""

    model: nn.Module
    class_names: list[str] | None = None  # other names for a class follow its first, after commas
    side: int | None = None
    crop: float = 1


class Normalised(nn.Module):
    """A model that expects normalised input, made into one that takes pixels in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model((images - self.mean) / self.std)


def _bare(name: str) -> str:
    """A key without what DataParallel and torch.compile put before it."""
    while name.startswith(("module.", "_orig_mod.")):
        name = name.partition(".")[2]
    return name.replace("._orig_mod.", ".")


def _fits(value: Any, own: Tensor) -> bool:
    return isinstance(value, Tensor) and (is_lazy(own) or value.shape == own.shape)


def load_weights(model: nn.Module, path: str | Path) -> nn.Module:
    """Load the safetensors file or checkpoint at `path` into `model`, without running pickled code.

    A mismatch leaves the model as it was.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no weights file {path}; check the path.")
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a wrong file fails wherever its first odd byte leads
        with path.open("rb") as file:
            head = file.read(100).lstrip()
        cause = (
            "it is damaged, or is not a state dict from torch.save with its default settings; fetch or save it again"
        )
        if head.startswith((b"<", b"version https://git-lfs")):
            cause = "it is a web page or a Git LFS pointer; download the file itself"
        elif isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            cause = "it holds pickled code, which is never run; save model.state_dict() instead"
        raise InputError(f"Could not load {path}: {cause}.") from error
    for wrapper in ("state_dict", "model_state_dict", "model_state", "model", "net"):
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not named weights; save model.state_dict().")

    own = model.state_dict()
    names = {_bare(name): name for name in own}
    given = {names.get(_bare(str(name)), name): value for name, value in state.items()}
    given = {name: tensor for name, tensor in own.items() if name.endswith("num_batches_tracked")} | given
    problems = [
        *(f"it lacks {name}" for name in own if name not in given),
        *(f"the model has no {name}" for name in given if name not in own),
        *(f"{name} has another shape" for name in own if name in given and not _fits(given[name], own[name])),
    ]
    if problems:
        more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
        keys = f"its first key is {next(iter(state), None)}"
        raise InputError(f"{path} does not fit the model ({problems[0]}{more}; {keys}); pass this model's state dict.")
    model.load_state_dict(given)
    return model


def load_model(name: str, weights: str | Path | None = None) -> Loaded:
    """Build a model, and load the file `weights` into it if there is one.

    `name` is `module:factory`, `file.py:factory`, `timm/<name>`, or another repository on Hugging Face.
    """
    if ":" in name:
        loaded = from_factory(load_function(name))
    elif name.endswith(".py") or Path(name).is_file():
        raise InputError(f"{name} is a file; name the model as file.py:factory, and give weights with --weights.")
    else:
        try:
            loaded = _from_timm(name) if name.startswith("timm/") or "/" not in name else _from_transformers(name)
        except ImportError as error:
            raise InputError(
                f"Loading {name} needs {error.name}; in advlib's folder run pip install '.[hub]'."
            ) from error
        except Exception as error:  # the hub clients' errors share no base class
            cause = str(error).partition("\n")[0].rstrip(".")
            raise InputError(f"Could not load {name} ({cause}); check the name and the network.") from error
    if weights is not None:
        load_weights(loaded.model if ":" in name else loaded.model.get_submodule("model"), weights)
    loaded.model.eval()
    return loaded


def from_factory(factory: Callable[..., Any], **offered: int) -> Loaded:
    """The factory gets those of the `offered` keywords that it names."""
    with blaming(f"build {name_of(factory)}"):
        model = factory(**{name: offered[name] for name in named_by(factory, offered)})
    if not isinstance(model, nn.Module):
        raise InputError(f"{name_of(factory)}() returned a {type(model).__name__}; return a torch.nn.Module.")
    class_names = getattr(model, "class_names", None)
    return Loaded(model, None if class_names is None else [str(each) for each in class_names])


def _from_timm(name: str) -> Loaded:
    import timm.data

    model: Any = timm.create_model(name.removeprefix("timm/"), pretrained=True)
    config = timm.data.resolve_model_data_config(model)
    names = model.pretrained_cfg.get("label_names")
    if subset := timm.data.infer_imagenet_subset(model):
        info = timm.data.ImageNetInfo(subset)
        names = [f"{info.label_name_to_description(synset, detailed=False)}, {synset}" for synset in info.label_names()]
    return Loaded(Normalised(model, config["mean"], config["std"]), names, config["input_size"][-1], config["crop_pct"])


def _from_transformers(name: str) -> Loaded:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model, report = AutoModelForImageClassification.from_pretrained(name, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError("it has no trained classification head")
    processor = AutoImageProcessor.from_pretrained(name)
    side = processor(images=torch.zeros(3, 256, 256, dtype=torch.uint8), return_tensors="pt").pixel_values.shape[-1]
    crop = getattr(processor, "crop_pct", None) or side / (processor.size.get("shortest_edge") or side)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0], [1.0])
    names = [model.config.id2label[index] for index in range(model.config.num_labels)]
    return Loaded(Normalised(model, mean, std), names, side, crop)


def match_classes(found: Sequence[str], class_names: Sequence[str] | None, classes: int) -> dict[str, int]:
    """Each folder name's class index, by one of the class's names or else as a number. It never guesses."""

    def plain(text: str) -> str:
        return " ".join(text.replace("_", " ").replace("-", " ").casefold().split())

    known: dict[str, set[int]] = {}
    for index, names in enumerate(class_names or ()):
        for name in (names, *names.split(",")):
            known.setdefault(plain(name), set()).add(index)
    numbered = any(name.isdecimal() for name in known)  # then a number is a name, and never an index
    matched = {}
    for name in found:
        indices = known.get(plain(name), set())
        if not indices and not numbered and name.isdecimal() and int(name) < classes:
            indices = {int(name)}
        if len(indices) != 1:
            cause = f"fits the model's classes {sorted(indices)}" if indices else "is none of the model's classes"
            raise InputError(
                f"The class {name!r} {cause}; name folders by class index (0 to {classes - 1}), "
                "list the model's class names in order with --classes FILE, or pass --no-labels."
            )
        matched[name] = min(indices)
    return matched
