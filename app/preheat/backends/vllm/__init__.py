"""This package serves a checkpoint on an unmodified vLLM, and keeps that server's KV in preheat's cache.

vLLM renders chat, computes, and parses replies. preheat relays each request to it with a *ticket*, under which vLLM's
offloading hands over the KV in *chunks*, and asks for those that it lacks.

    startup.py    checks the program and the flags, and has model.py find the files
    server/       writes vLLM's command line, runs it, and calls it
    launch.py     starts vLLM, and learns what it stores
    backend.py    holds the model's parts, and explains a request
    answer.py     relays a request, and passes the answer on
    bodies.py     writes what vLLM is sent, and refuses what could reach another tenant
    prompts.py    finds a prompt's cache breakpoints, and explains its miss
    priming.py    has a hybrid model leave its state where a system prompt ends
    plugin/       is the module that vLLM loads
    chunks/       takes the chunks into the tiers, and gives them back
"""
