"""A checkpoint's files and tensors, in a folder or on the Hub."""
