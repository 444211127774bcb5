"""Runs many of the stateful test's sequences on a sharded and a plain model, and shrinks those that differ.

python benchmarks/state_sequences.py --sequences 2000
python benchmarks/state_sequences.py --sequences 300 --ranks
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.measuring import write_results
from tests.api.state.lockstep import draw_sequences, replay, shrink
from tests.ranks import run_on_ranks

BATCH = 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sequences", type=int, default=2000)
    parser.add_argument("--length", type=int, default=12, help="actions in a sequence")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--ranks", action="store_true", help="2 real ranks, in place of a simulated mesh")
    options = parser.parse_args()
    torch.set_num_threads(1)

    def run(function: Callable[[Any], Any], argument: Any) -> Any:
        return run_on_ranks(2, function, argument, patience=60)[0] if options.ranks else function(argument)

    counts, failed, end = Counter[str](), [], options.first_seed + options.sequences
    for seed in range(options.first_seed, end, BATCH):
        found, failures = run(replay, draw_sequences(min(BATCH, end - seed), options.length, seed))
        counts += found
        for sequence, _ in failures:
            shortest, error = run(shrink, sequence)
            failed.append(shortest)
            print(shortest, error, sep="\n")
        print(f"{counts['sequences']} sequences, {len(failed)} failed", flush=True)
    for what, count in counts.most_common():
        print(f"{count:6}  {what}")
    name = "state_sequences_on_ranks" if options.ranks else "state_sequences"
    write_results(name, {"counts": dict(counts.most_common()), "failed": failed})
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
