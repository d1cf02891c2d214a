"""Probes are the inputs on which a program is compared with transformers. All uses share what is here."""
