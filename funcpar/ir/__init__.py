"""The program between capture and lowering: its graph, the passes over it, its schedule and its timeline."""
