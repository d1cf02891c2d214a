"""Finds, checks, opens and packs the programs that builds have made."""
