"""Jobs that go through a dataset once, on the loader's sources, ops and engine."""
