"""The embedded engine, which computes Hugging Face checkpoints on preheat's own devices.

A `Worker` thread owns the device, and steps one `Engine` for each model. In a step, the `Scheduler` decides which
tokens to compute, the `Runner` takes them through the `Model`, and the `Outbox` carries the text to the event loop.
"""
