"""The real schedulers with no model behind them: on a virtual clock, or in a real server."""
