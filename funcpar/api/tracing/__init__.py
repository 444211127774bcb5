"""The first stage of a call: from a function and its arguments to a `Traced` graph."""
