"""Compile: an export is specialised to fixed shapes."""
