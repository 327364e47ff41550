"""The parts of `curator-cluster report`: its tables, charts, advice and page."""
