"""The last stages of a call: from a `Planned` graph to an `Executable`, and running that."""
