"""Each route's wire format, to the one internal request and back from the one stream of events."""
