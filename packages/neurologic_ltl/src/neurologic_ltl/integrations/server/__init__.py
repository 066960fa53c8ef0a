"""An OpenAI-compatible server with continuous batching. It needs the `serve` extra.

- `app`, `access`: the routes, and who may call them.
- `bodies`, `responses`, `errors`: OpenAI's formats.
- `service`: a request's lifecycle, as a coroutine. `config` has its limits.
- `scheduler`: the thread that runs the model and the engine for all requests.
- `rows`, `text_buffer`: a choice's sampling state, and its text with stop strings applied.
- `packed_model`: one forward pass for sequences of any lengths.
- `preemption`: time slices for constraint work whose cost is unknown.
"""
