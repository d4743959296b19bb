"""Replaying a training step from a CUDA graph, since Python launches its kernels more slowly than a GPU runs them."""

import gc
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from advlib._engine.acceleration import is_tuned
from advlib._engine.agreement import IN_HALF_PRECISION, same_gradients
from advlib._engine.devices import is_out_of_memory
from advlib._engine.seeds import seeded
from advlib._engine.state import has_hooks, left_as_it_was

KNOWN_CODE = re.compile(
    r"torch\.nn\.modules\.\w+"
    r"|torchvision\.models\.(resnet|densenet)"
    r"|advlib\.models(\.(small|medium|full_size|published|whitening))?"
)
FEWEST_STEPS = 50  # recording takes about as long as it would save on so many

Step = Callable[[Tensor], None]  # from the rows of a batch, it sets the gradients of a model's weights


def can_replay(model: nn.Module) -> bool:
    """A replay repeats the kernels and not the Python around them, so it is only for layers whose code is known."""
    for layer in model.modules():
        homes = type(layer).__module__, getattr(layer.forward, "__module__", None) or ""
        if not all(KNOWN_CODE.fullmatch(home) for home in homes):
            return False
        if getattr(layer, "momentum", 0) is None or getattr(layer, "memory_efficient", False):  # these ask the host
            return False
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return not has_hooks(model) and not any(weight._backward_hooks or _is_in_use(weight) for weight in weights)


def _is_in_use(weight: Tensor) -> bool:
    """Whether an earlier output is still tied to the `weight`, which ties its gradient to a stream that is not ours.

    Autograd makes the weight's node afresh each time, unless something holds on to it.
    """
    get_gradient_edge(weight).node.metadata["marked"] = True  # type: ignore[index]
    return get_gradient_edge(weight).node.metadata.pop("marked", False)  # type: ignore[attr-defined]


def replayed(step: Step, model: nn.Module, batches: Sequence[Tensor], epochs: int) -> Step:
    """A faster `step` for the sizes of these `batches`, if it gives the same gradients. Otherwise `step` itself."""
    device = batches[0].device
    if device.type != "cuda" or not is_tuned(device) or epochs * len(batches) < FEWEST_STEPS or not can_replay(model):
        return step
    examples = {len(rows): rows for rows in batches}
    torch.cuda.synchronize(device)
    try:
        with _old_graphs_gone(), torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
            # This also warms each size up. The graphs come afterwards, so that they can have the same memory.
            expected = {size: _gradients(step, model, rows) for size, rows in examples.items()}
            memory = torch.cuda.graph_pool_handle()
            graphs = {size: _recorded(step, model, rows, memory) for size, rows in examples.items()}
            actual = {size: _gradients(graphs[size], model, rows) for size, rows in examples.items()}
            is_sound = all(same_gradients(expected[size], actual[size], IN_HALF_PRECISION[1]) for size in examples)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        is_sound = False
    torch.cuda.synchronize(device)
    return (lambda rows: graphs[len(rows)](rows)) if is_sound else step


@contextmanager
def _old_graphs_gone() -> Iterator[None]:
    """A graph that the garbage collector destroys spoils the one that is being recorded."""
    gc.collect()
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """CUDA cannot record the default stream. Each new one would keep a workspace of its own."""
    return torch.cuda.Stream(device)


def _gradients(step: Step, model: nn.Module, rows: Tensor) -> Tensor:
    with left_as_it_was(model), seeded(0, rows.device):
        step(rows)
    return torch.cat([weight.grad.flatten().float() for weight in model.parameters() if weight.grad is not None])


def _recorded(step: Step, model: nn.Module, example: Tensor, memory: "torch.cuda._POOL_HANDLE") -> Step:
    graph, recorded_rows = torch.cuda.CUDAGraph(), example.clone()
    with torch.cuda.graph(graph, memory, _side_stream(example.device), capture_error_mode="thread_local"):
        step(recorded_rows)
    gradients = [(weight, weight.grad) for weight in model.parameters()]

    def replay(rows: Tensor) -> None:
        recorded_rows.copy_(rows)
        graph.replay()
        for weight, gradient in gradients:
            weight.grad = gradient

    return replay
