"""Finds the best build within limits on size, loss and speed, and builds as few as it can on the way.

`candidates` lists what could be built, `search` says which to build next and runs nothing, `trials` builds
and measures it, `loop` joins them, and `verdict` puts the outcome into words.
"""
