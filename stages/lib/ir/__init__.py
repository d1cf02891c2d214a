"""Writing and matching ONNX graphs, and the recipes that say where their weights come from."""
