"""The plain values that every stage shares: meshes, specs, layouts, hardware and descriptions of tensors."""
