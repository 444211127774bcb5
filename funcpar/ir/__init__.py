"""The program between capture and lowering: its graph, regions, liveness, schedule and timeline."""
