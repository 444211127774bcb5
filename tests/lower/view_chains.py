import math
import random


def random_views(seed):
    """Returns a function that makes up to four reshapes, permutations and added dimensions."""
    rng = random.Random(seed)
    kinds = ["reshape", "permute", "transpose", "t", "unsqueeze"]
    steps = [(rng.choice(kinds), rng.sample(range(16), 16)) for _ in range(rng.randrange(5))]

    def views(x):
        for kind, shuffled in steps:
            dims = [dim for dim in shuffled if dim < x.ndim]
            if kind == "reshape":
                x = x.reshape(math.prod(x.shape[: dims[0]]), math.prod(x.shape[dims[0] :]))
            elif kind == "permute":
                x = x.permute([dim - x.ndim for dim in dims])
            elif kind == "transpose":
                x = x.transpose(dims[0], -1)
            elif kind == "t" and x.ndim <= 2:
                x = x.t()
            else:
                x = x.unsqueeze(dims[0])
        return x

    return views
