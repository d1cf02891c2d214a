"""This package builds and runs programs for Qualcomm Cloud AI 100."""
