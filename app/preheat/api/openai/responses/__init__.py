"""These modules implement the Responses API, `/v1/responses`, whose answers can be stored and continued."""
