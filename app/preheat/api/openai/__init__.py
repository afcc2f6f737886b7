"""These modules translate the bodies of OpenAI's APIs into requests, and backends' events into their answers."""
