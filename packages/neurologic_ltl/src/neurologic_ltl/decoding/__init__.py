"""Constrained decoding.

- `encoding`, `search`, `results`: prepare a batch of requests, run it, and build its results.
- `reasoning`, `reasoning_tags`: the unconstrained phase of a reasoning model, before `search`.
- `plain_search`: beam search for a request without a constraint.
- `engine`: the compiled constraints, their state and the steering, all in tensors.
- `beam`, `ranking`, `lookahead`, `beam_results`: NeuroLogic's beam search for a whole batch.
- `sampling`: sampling, with the same engine.
- `loops`: the loops that alternate those steps with the model's.
- `repetition`, `stop_conditions`: n-gram blocking; end tokens and stop strings.
"""
