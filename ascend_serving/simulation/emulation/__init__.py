"""`serve --emulate`: the real server and scheduler, over a worker that has no model."""
