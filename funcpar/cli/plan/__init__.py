"""`funcpar plan` predicts whether a language model's training step fits on so many devices, and its speed.

Start at `command.py`.

| file | job |
| --- | --- |
| `arguments.py`, `precisions.py` | The command line, and the dtypes that it offers |
| `config.py` | Finds and reads the model's `config.json` |
| `model.py`, `step.py` | Build the model on the meta device, and its training step |
| `budget.py` | The result, with a row for each count of devices, and its JSON file |
| `layout_words.py` | Says in words what a plan does |
| `text.py`, `page.py`, `chart.py` | Show the result in a terminal, and as a web page |
| `outputs.py` | Checks the paths to write to, and writes the files |
| `causes.py` | Shortens the errors of other libraries |
"""
