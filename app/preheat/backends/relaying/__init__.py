"""This package holds what every backend needs that passes requests on to a server. Upstreams and vLLM both do.

connections.py  holds the connections to the server
requests.py     checks and writes what the server is sent
answers.py      passes the server's answer on, and reads its usage
"""
