"""OpenAI's HTTP API over the engine, with sources.

There are two threads: an event loop for HTTP, and the engine's. A *call* is one HTTP request. It
becomes one engine `Request` for each choice, and passes through these modules:

1. `connections` and `middleware` limit connections, check the key, and read the body.
2. `app` routes it, and hands the rest to the engine's thread through `async_engine`.
3. There, between two steps, `handler` parses it by `protocol`, tokenizes it, reserves its `quota`
   and adds its requests. Such work is a task, which `tasks` schedules.
4. After each step, `async_engine` passes the new output back to the event loop, where `replies`
   and `choices` format it.

`server` puts these together.
"""
