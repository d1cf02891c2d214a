"""Writes a program's graph in the forms that the compiler takes, and checks it against its rules."""
