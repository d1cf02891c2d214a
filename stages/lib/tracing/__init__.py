"""Runs transformers' own code without weights, and writes it down as a graph of kernel ops."""
