"""This package is the HTTP server. It turns each API's wire format into the typed requests that backends take."""
