"""A capture as its files describe it: what the readers of all formats share."""
