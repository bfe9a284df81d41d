"""Match a call in a checkpoint's recompute with the call that it repeats.

The repeat must write no forward rows, yet apply the same changes with the same noise. Under reentrant
checkpointing it is also the only call that has a graph, so its gradients need the original's `micro` and `call`.
"""

import collections
import weakref
from typing import NamedTuple

from runner.hooks import private
from runner.hooks.graph import born
from runner.hooks.taps import Site, Visit


class _Original(NamedTuple):
    visit: Visit
    next_node: int
    region: object | None


class Recomputes:
    def __init__(self) -> None:
        # By site and by the number of backward passes that were in progress: checkpoints nest.
        self._calls: dict[tuple[Site, int], list[_Original]] = {}
        self._repeated: collections.Counter[tuple[Site, int, int]] = collections.Counter()

    def remember(self, site: Site, visit: Visit, depth: int) -> None:
        region = private.saved_tensor_region()
        if region is not None or private.inside_function():
            # A weak reference, since the region's object holds the checkpoint's inputs.
            original = _Original(visit, private.next_node_number(), region and weakref.ref(region))
            self._calls.setdefault((site, depth), []).append(original)

    def original_of(self, site: Site, depth: int) -> Visit | None:
        calls, node = self._calls.get((site, depth - 1)), private.running_node()
        if not calls or node is None:
            return None
        number = born(node)
        if "checkpoint" in node.name().lower():  # Reentrant: the region ran just after this node was made.
            region = [call for call in calls if call.next_node > number]
        else:  # This node is the last one of its region, and has asked for a tensor that was not kept.
            last = max((i for i, call in enumerate(calls) if call.next_node <= number), default=0)
            first = last
            while first and calls[first - 1].region is calls[last].region:
                first -= 1
            region = calls[first:]
        key = (site, private.backward_id(), number)
        self._repeated[key] += 1
        return region[min(self._repeated[key], len(region)) - 1].visit._replace(again=True) if region else None

    def clear(self) -> None:
        self._calls.clear()
        self._repeated.clear()
