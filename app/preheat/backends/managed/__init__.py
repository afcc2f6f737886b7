"""This package runs an engine as a child process. llama-server and vLLM are both run this way.

backend.py     ties a backend to its engine, from the drain to the end
supervisor.py  starts the engine, notices when it has crashed or hung, and restarts it
process.py     holds the process, its output and its private folders
reaper.py      ends all of the engine's processes and removes their files, even after preheat has been killed
"""
