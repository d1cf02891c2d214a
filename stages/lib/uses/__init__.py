"""A use is what a model is built to do."""
