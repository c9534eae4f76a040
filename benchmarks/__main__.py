"""Time purestep beside its peers. Run nothing else on the machine meanwhile."""

import argparse
import importlib
import inspect
import platform
from pathlib import Path

import torch

from benchmarks.processes import REPEATS
from benchmarks.workloads import AVAILABLE, CPU, OTHER_MODELS

ON_GPU = [name for name, workload in AVAILABLE.items() if workload.device == "cuda"]
CHARTED = ("padding", "sft", "dpo")
# name: (module, function, arguments)
BENCHMARKS = {name: ("steps", "main", name) for name in CPU} | {
    **{name: ("gpu", "main", name) for name in ON_GPU},
    "loop": ("loops", "main", "mlp"),
    **({"gpu_loop": ("loops", "main", "gpu_mlp")} if ON_GPU else {}),
    "population": ("population", "main"),
    "per_example": ("per_example", "main"),
    "first_step": ("processes", "first_steps", "gpt"),
    **{name: ("cold_starts", name) for name in ("depth", "finetune_start")},
    "memory": ("processes", "memory"),
    "lora": ("lora", "main"),
    "instruct": ("instruct", "main"),
    **{name: ("steps", "beside_a_plain_loop", name) for name in OTHER_MODELS},
    "padding": ("padding", "main"),
    "head": ("padding", "head"),
    **{kind.lower(): ("post_training", "beside_trl", kind) for kind in ("SFT", "DPO")},
    **{name: ("post_training", name) for name in ("qlora", "generation")},
    "moments": ("moments", "main"),
    **({"gpu_padding": ("gpu_padding", "main")} if ON_GPU else {}),
    **({"gpu_instruct": ("instruct", "memory_on_a_gpu")} if ON_GPU else {}),
    **{name: ("meshes", name) for name in ("mesh_speed", "mesh_memory", "llama_estimates")},
    "tensors": ("scaling", "main"),
    "long_run": ("processes", "long_runs"),
    **{
        name: (name, "main")
        for name in (
            "shortcuts",
            "clicks",
            "optimizers",
            "second_order",
            "convergence",
            "curvature_convergence",
            "ranks",
            "checkpoints",
        )
    },
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument(
        "--chart", type=Path, default="runs/speed.png", help="where to draw padding, sft and dpo"
    )
    parser.add_argument(
        "--repeats", type=int, default=REPEATS, help="of each figure that takes a new process"
    )
    parser.add_argument(
        "--compiled",
        action="store_true",
        help="compile `lora`'s step and `padding`'s peer: slow",
    )
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    unknown = set(args.names) - set(BENCHMARKS)
    if unknown:
        parser.error(f"there is no benchmark {', '.join(unknown)}; try {', '.join(BENCHMARKS)}")
    gpu = f", {torch.cuda.get_device_name()}" if ON_GPU else ""
    print(
        f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads{gpu}"
    )
    charted = {}
    for name in args.names or BENCHMARKS:
        module, function, *arguments = BENCHMARKS[name]
        run = getattr(importlib.import_module(f"benchmarks.{module}"), function)
        taken = {"repeats", "compiled"} & set(inspect.signature(run).parameters)
        result = run(*arguments, **{option: getattr(args, option) for option in taken})
        if name in CHARTED:
            charted[name] = result
            importlib.import_module("benchmarks.chart").draw(charted, args.chart)
    if charted:
        print(f"\nThe chart is in {args.chart}.")


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as error:
        extra = "bench-gpu" if torch.cuda.is_available() else "bench"
        raise SystemExit(f"This needs {error.name}. Run: pip install '.[{extra}]'") from None
