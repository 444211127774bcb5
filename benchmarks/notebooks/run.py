"""Runs the notebooks in this folder, and saves each with its outputs.

    python benchmarks/notebooks/run.py [NAME ...] [--quick] [--results FOLDER] [--out FOLDER]

The notebooks read the benchmarks' results files, and time nothing themselves. `--quick` shrinks what they
compute. With it or with `--results`, files are written only to `--out`.
"""

import argparse
import os
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

FOLDER = Path(__file__).resolve().parent
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))


def run(name: str, settings: dict[str, str]) -> nbformat.NotebookNode:
    """Runs the named notebook, and returns it. `settings` are the environment variables that `common.py`
    reads."""
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    with tempfile.TemporaryDirectory() as sockets:  # so that the kernel opens no port
        config = Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"})
        client = NotebookClient(
            notebook, config=config, record_timing=False, coalesce_streams=True, startup_timeout=300
        )
        client.execute(cwd=FOLDER, env=os.environ | settings)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # warnings name this machine's paths
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--results", type=Path, help="another folder of results files")
    parser.add_argument("--out", type=Path, help="a folder for the notebooks and their pictures")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"{min(unknown)} is none of {', '.join(NAMES)}")
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or (Path(scratch) if options.quick or options.results else None)
        folders = {"NOTEBOOK_RESULTS": options.results, "NOTEBOOK_PICTURES": out}
        settings = {name: str(folder.resolve()) for name, folder in folders.items() if folder}
        (out or FOLDER).mkdir(parents=True, exist_ok=True)
        for name in options.names:
            notebook = run(name, settings | {"NOTEBOOK_QUICK": "1" if options.quick else ""})
            nbformat.write(notebook, (out or FOLDER) / f"{name}.ipynb")
            print(f"Ran {name}.ipynb", flush=True)


if __name__ == "__main__":
    main()
