"""How far `torch.optim.Muon` on four ranks drifts from one device, beside what rounding alone does.

python benchmarks/muon_drift.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.measuring import write_results
from tests.ranks import run_on_ranks
from tests.runtime.test_matrix_optimizers import muon_drifts

RANKS, WIDTH, STEPS = 4, 64, 5


def main() -> None:
    results = {}
    for rows in (16, 256):
        results[rows], *_ = run_on_ranks(RANKS, muon_drifts, rows, WIDTH, STEPS)
        print(f"A batch of {rows}:", results[rows])
    write_results("muon_drift", results)


if __name__ == "__main__":
    main()
