"""The front end turns a request into tokens for an engine, and the engine's output into events.

    GenerationRequest -> InputProcessor -> EngineRequest -> engine -> EngineOutput -> OutputProcessor -> events

An engine that gives logits, and not text, also uses a `SequenceDecoder` to sample and detokenize each reply.
"""
