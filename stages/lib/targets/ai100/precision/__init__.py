"""Simulates a card's fp16 arithmetic on the host, and finds the nodes that must stay in fp32."""
