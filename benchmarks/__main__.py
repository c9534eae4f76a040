"""Time purestep beside its peers. Run nothing else on the machine meanwhile."""

import argparse
import functools
import importlib
import platform

import torch

from benchmarks import steps

BENCHMARKS = {name: functools.partial(steps.main, name) for name in steps.WORKLOADS} | {
    name: lambda name=name: importlib.import_module(f"benchmarks.{name}").main()
    for name in ("clicks", "second_order", "convergence", "ranks")
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; by default all")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    print(f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads")
    for name in names:
        BENCHMARKS[name]()
