"""The second stage of a call: from a `Traced` graph to a `Planned` one, with a layout for each value."""
