"""The validate stage compares a build's programs with transformers."""
