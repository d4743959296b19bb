"""Users' own models: a factory in their code with a weights file, or a name on timm or Hugging Face."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor, nn

from advlib._engine.user_code import blaming, load_function, name_of, named_by
from advlib.errors import InputError
from advlib.models.preprocessing import Normalised, Preprocessing, Transform, measure, output_size
from advlib.models.published import PUBLISHED, PublishedResNet, checkpoint_of
from advlib.models.weights import load_and_describe, load_weights


class Loaded(NamedTuple):
    """A `model`, with what its source says of it: `class_names`, and the `side` of its images if they are square.

    `resize` takes a PIL image to the one that the model should see. `notes` say which weights were chosen.
    """

    model: nn.Module
    class_names: list[str] | None = None  # other names for a class follow its first, after commas
    side: int | None = None
    resize: Preprocessing | None = None
    notes: tuple[str, ...] = ()


def load_model(name: str, weights: str | Path | None = None) -> Loaded:
    """Build a model, and load the file `weights` into it if there is one.

    `name` is `module:factory`, `file.py:factory`, `timm/<name>`, another repository on Hugging Face, a saved folder,
    or one of the `published/` ResNets.
    """
    path = Path(name).expanduser()
    is_factory = ":" in name and not path.is_dir() and not {"/", "\\"} & set(name.rpartition(":")[2])
    if is_factory:
        loaded = from_factory(load_function(name))
    elif name in PUBLISHED:
        return Loaded(load_weights(PublishedResNet(name), weights or checkpoint_of(name)).eval())
    elif name.endswith(".py") or path.is_file():
        raise InputError(f"{name} is a file; name the model as file.py:factory, and give weights with --weights.")
    else:
        loaded = _from_hub(name)
    if weights is not None:
        notes = load_and_describe(loaded.model if is_factory else loaded.model.get_submodule("model"), weights)
        loaded = loaded._replace(notes=(*loaded.notes, *notes))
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


def _from_hub(name: str) -> Loaded:
    folder = Path(name).expanduser()
    saved = (folder / "config.json").is_file()
    if not saved and (PureWindowsPath(name).anchor or name.startswith((".", "~")) or "\\" in name):
        raise InputError(f"There is no saved model at {name}; give the folder that holds its config.json.")
    try:
        if saved:
            config = json.loads((folder / "config.json").read_bytes())
            by_timm = "architecture" in config and "model_type" not in config
            return _from_timm(f"local-dir:{folder}") if by_timm else _from_transformers(str(folder))
        return _from_timm(name) if name.startswith("timm/") or "/" not in name else _from_transformers(name)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"Loading {name} needs {error.name}; in advlib's folder run pip install '.[hub]'.") from error
    except Exception as error:  # the hub clients' errors share no base class
        cause = str(error).partition("\n")[0].rstrip(".")
        fix = "save the model and its image processor there again" if saved else "check the name and the network"
        raise InputError(f"Could not load {name} ({cause}); {fix}.") from error


def _from_timm(name: str) -> Loaded:
    import timm.data

    model: Any = timm.create_model(name.removeprefix("timm/"), pretrained=True)
    config = timm.data.resolve_model_data_config(model)
    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, Mapping):
        by_index = {int(index): each for index, each in names.items()}
        names = [by_index.get(index, f"class {index}") for index in range(model.num_classes)]
    if not names and (subset := timm.data.infer_imagenet_subset(model)):
        names = _imagenet_names(subset)
    transform = timm.data.create_transform(**config)
    return _wrapped(name, model, names, transform, config["input_size"][0], config["mean"], config["std"])


def _from_transformers(name: str) -> Loaded:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model, report = AutoModelForImageClassification.from_pretrained(name, output_loading_info=True)
    if report["missing_keys"]:
        raise InputError(f"{name} has no trained classification head; name a model that was trained to classify.")
    processor = AutoImageProcessor.from_pretrained(name)
    names = [model.config.id2label[index] for index in range(model.config.num_labels)]
    mean, std = getattr(processor, "image_mean", None), getattr(processor, "image_std", None)
    channels = getattr(model.config, "num_channels", 3)
    return _wrapped(name, model, names, partial(_processed, processor), channels, mean, std)


def _processed(processor: Any, image: Image.Image) -> Tensor:
    return processor(images=image, return_tensors="pt")[processor.model_input_names[0]][0]


def _wrapped(
    name: str, model: nn.Module, names: list[str] | None, transform: Transform, channels: int, mean: Any, std: Any
) -> Loaded:
    if channels not in (1, 3):
        raise InputError(f"{name} takes {channels} channels, not 1 or 3; build it in a function, as file.py:factory.")
    own = measure(name, transform, channels, mean, std)
    size = output_size(name, own)
    side = size[0] if size and size[0] == size[1] else None
    return Loaded(Normalised(model, own.mean, own.std, own.order), _with_synsets(names), side, own if size else None)


def _imagenet_names(subset: str) -> list[str]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    return [f"{info.label_name_to_description(synset, detailed=False)}, {synset}" for synset in info.label_names()]


def _with_synsets(names: list[str] | None) -> list[str] | None:
    """ImageNet's folders go by synset, so add those to names that are ImageNet's 1,000 in the usual order."""
    if not names or len(names) != 1000:
        return names
    usual = [name.split(", ") for name in _imagenet_names("imagenet-1k")]
    pairs = list(zip(names, usual, strict=True))
    # A few differ between the lists in use, such as "crane2". Any that belongs to another class shows another order.
    differing = {name.split(", ")[0] for name, synonyms in pairs if name.split(", ")[0] not in synonyms}
    if len(differing) > 20 or any(differing & {synonyms[0], synonyms[-1]} for synonyms in usual):
        return names
    return [
        ", ".join(synonyms) if name in ", ".join(synonyms) else f"{name}, {synonyms[-1]}" for name, synonyms in pairs
    ]
