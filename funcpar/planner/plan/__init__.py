"""`Plan`, the planner's answer in the form that users hold and save, and from which every report derives.

`make.py` builds one from a timeline, and `encoding.py` has the parts of its file.
"""

from funcpar.planner.plan.make import make_plan, planned_tensors
from funcpar.planner.plan.plan import Plan, load_plan

__all__ = ["Plan", "load_plan", "make_plan", "planned_tensors"]
