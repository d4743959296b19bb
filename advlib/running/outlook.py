"""How much work a run has before it, and how much is left."""

import statistics
import time
from collections.abc import Iterable, Sequence

import torch

from advlib._engine.progress import progress
from advlib.store import Node, Store
from advlib.units import duration, in_bytes

QUIET_SECONDS = 60  # between lines of progress in a log file


def list_jobs(nodes: Sequence[Node], store: Store) -> None:
    """A line for each, with its time and disk unless the `store` is known to have it."""
    for node in nodes:
        state = "cached"
        if node.key not in store.digests:
            cost = node.job.estimate_cost(store.device)
            state = f"{duration(cost.seconds)} {in_bytes(cost.bytes):>7}" if cost else "unknown"
        print(f"{state:>16}  {type(node.job).__name__:15}  {node.job.in_words()}")


def outlook(todo: Sequence[Node], total: int, device: torch.device, processes: int) -> str:
    """One sentence on the jobs `todo`, out of a `total`, when so many `processes` share them."""
    costs = [node.job.estimate_cost(device) for node in todo]
    known = [cost for cost in costs if cost]
    seconds, size = sum(cost.seconds for cost in known), sum(cost.bytes for cost in known)
    sharing = max(min(processes, len(todo)), 1)
    where = f"{device} with {sharing} processes" if sharing > 1 else device
    needed = f"about {duration(seconds / sharing)} on {where}, and {in_bytes(size)} of disk"
    if len(known) < len(costs):
        needed += f", without {len(costs) - len(known)} of unknown cost"
    return f"{len(todo)} of {total} jobs to do: {needed}."


def follow(todo: Sequence[Node], finished: Iterable[Node], device: torch.device) -> None:
    """A bar in a terminal and a line a minute elsewhere, with the jobs weighed by their estimates."""
    costs = {node: node.job.estimate_cost(device) for node in todo}
    typical = statistics.fmean([cost.seconds for cost in costs.values() if cost] or [1])
    weights = {node: max(cost.seconds if cost else typical, 1e-3) for node, cost in costs.items()}
    total, done, started = sum(weights.values()), 0.0, time.monotonic()
    spoke, style = started, "{l_bar}{bar}| {elapsed}, {remaining} left{postfix}"
    with progress(None, "jobs", total=total, bar_format=style) as bar:
        for count, node in enumerate(finished, 1):
            done, now = done + weights[node], time.monotonic()
            bar.set_postfix_str(f"{count} of {len(todo)}", refresh=False)
            bar.update(min(weights[node], total - bar.n))
            if bar.disable and now - spoke > QUIET_SECONDS:
                spoke, left = now, (now - started) * (total - done) / done
                print(f"{count} of {len(todo)} jobs done; about {duration(left)} left.", flush=True)
