"""The parts of batch norm. Its leading dimensions split like a batch, and its channels with no collective."""

from funcpar.ops.batchnorm.function import BATCH_NORM
from funcpar.rules.notation import Rule, Table

TABLE: Table = {each.op: Rule(**each.rule) for each in BATCH_NORM.passes}
