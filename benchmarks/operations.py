"""Count the tensor operations of a training round, and its host-device synchronisations.

A round is one step of each part of the model, at all sites. The counts need no GPU.
`--stacked` stacks a site's graphs as a GPU does. Data is synthetic.
"""

import argparse
import re
import statistics
from collections import Counter, defaultdict
from unittest import mock

from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lgmf_client.batches import MAX_BATCH_ELEMENTS
from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.study import Study
from lgmf_server.simulation.simulated_site import SimulatedSite
from lgmf_server.simulation.simulator import simulate

SYNCHRONISING_CALLS = {
    "cpu",
    "item",
    "tolist",
    "nonzero",
    "unique",
    "linalg_eigh",
    "__bool__",
    "__float__",
}


class OperationCounter(TorchDispatchMode):
    """Counts every operation, with views and the backward pass included."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


class SynchronisationCounter(TorchFunctionMode):
    """Counts the calls that block the host until the device has a result."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in SYNCHRONISING_CALLS
        return function(*args, **(kwargs or {}))


def count_by_activity(loaders):
    activities, replies, handle_request = [""], [], SimulatedSite.handle_request

    def handle_and_count(*args):
        with OperationCounter() as operations, SynchronisationCounter() as synchronisations:
            reply = handle_request(*args)
        replies.append((activities[-1], operations.count, synchronisations.count))
        return reply

    with mock.patch.object(SimulatedSite, "handle_request", handle_and_count):
        study = Study().changed({"training.rounds": 14})
        simulate(
            study,
            loaders,
            metrics_only=True,
            on_progress=lambda progress: activities.append(progress.activity),
        )
    counts = defaultdict(Counter)
    for activity, operations, synchronisations in replies:
        counts[activity].update(operations=operations, synchronisations=synchronisations)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", dest="site_count", type=int, default=24)
    parser.add_argument("--subjects", dest="subject_count", type=int, default=2442)
    parser.add_argument("--stacked", action="store_true")
    options, stages = vars(parser.parse_args()), defaultdict(list)
    if options.pop("stacked"):
        MAX_BATCH_ELEMENTS["cpu"] = MAX_BATCH_ELEMENTS["cuda"]
    for activity, counts in count_by_activity(create_synthetic_sites(**options)).items():
        if match := re.search(r": (.+), round", activity):
            stages[match[1]].append(counts)
    for kind in ("operations", "synchronisations"):
        medians = {
            name: statistics.median_low(counts[kind] for counts in stage_counts)
            for name, stage_counts in stages.items()
        }
        print(f"{sum(medians.values())} {kind} in a round: {medians}")


if __name__ == "__main__":
    main()
