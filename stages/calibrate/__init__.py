"""The calibrate stage rounds weights so that they lose least on a text, within a size."""
