"""transformers' `Trainer` on a funcpar mesh, for which a user changes only the import.

The trainer's own code runs as it does under DDP: each rank loads its own batch, calls the model with it, and
gets its own results. Only the model's call differs, so subclasses and their losses need no changes.

| file | job |
| --- | --- |
| `trainer.py` | The mixin, which puts the rest in place |
| `arguments.py` | Refuses the `TrainingArguments` that cannot be honoured |
| `per_rank.py` | The model's call: all ranks' batches joined into one, or else one after another |
| `../turns.py` | Runs the batches one after another |
| `batches.py` | Which batches may be joined, and how they are padded |
| `joined_forward.py`, `rank_losses.py` | The captured forward, with a loss for each rank's rows |
| `token_scores.py` | TRL's fused head, in ops that can be planned |
| `../own_results.py` | Hands each rank its results, and averages their gradients |
| `outside_uses.py` | Refuses a loss that uses the parameters outside the model's call |
| `weights.py`, `meta_models.py` | Load weights into the plan's layouts |
| `checkpoints.py`, `position.py` | Saving, and resuming on any number of ranks |
"""

from funcpar.integrations.hf.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
