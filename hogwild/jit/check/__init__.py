"""What a call can read and change, and the comparison of a replay with the eager call."""
