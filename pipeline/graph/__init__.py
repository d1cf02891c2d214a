"""This package keeps an import path that users' own stages rely on."""
