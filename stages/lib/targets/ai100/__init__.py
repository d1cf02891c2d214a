"""Qualcomm Cloud AI 100."""
