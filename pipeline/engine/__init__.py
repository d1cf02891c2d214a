"""The engine keys, stores, shares and schedules the runs of stages. It knows nothing of what they do."""
