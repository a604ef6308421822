"""One adapter an engine. Only these modules touch the private attributes of the engines."""
