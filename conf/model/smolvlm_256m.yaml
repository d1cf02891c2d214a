# SmolVLM-256M-Instruct, a small chat model that sees
source: HuggingFaceTB/SmolVLM-256M-Instruct
