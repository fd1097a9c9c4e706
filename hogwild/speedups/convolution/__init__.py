"""Convolutions in the channels-last layout."""
