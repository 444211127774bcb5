"""Runs many of the tests' random programs against eager float64, and lists the seeds that differ."""

import argparse
import random
import sys
from pathlib import Path

import torch
from measuring import write_results

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import test_random_programs, test_random_sizes

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--sizes", action="store_true", help="the programs whose sizes change between calls")
    options = parser.parse_args()
    count, failed = options.programs, []
    check_program = (test_random_sizes if options.sizes else test_random_programs).check_program
    torch.set_num_threads(1)
    for seed in range(count):
        try:
            check_program(random.Random(seed))
        except Exception as error:
            failed.append(seed)
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
        if (seed + 1) % 100 == 0:
            print(f"{seed + 1} programs, {len(failed)} failed", flush=True)
    write_results(
        "random_sizes" if options.sizes else "random_programs", {"programs": count, "failed seeds": failed}
    )
    sys.exit(bool(failed))
