"""The DTensors that funcpar hands out, which behave as whole tensors outside a call.

`tensor` has the type, and `dispatch` picks the way in which each op runs. All modules but `pickling` import
DTensor, so they are imported late.
"""
