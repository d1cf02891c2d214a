"""The stages of a build, as plain functions, and what they share."""
