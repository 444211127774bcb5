"""The fused ops for mixtures of experts.

`layer.py` has a whole layer as one op, whose `gates.py` lists the activations that it knows. `matmul.py` has
the two products from which any other layer is built. In all of them `ids [tokens, choices]` names each
token's experts, and an id that names no expert adds nothing. `routing.py` has what they share.
"""
