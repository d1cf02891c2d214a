"""Keeps account of the memory in which sequences have their state. Nothing here touches a tensor."""
