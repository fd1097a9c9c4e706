"""What a run tells its user: the bar, the summary and the metrics."""
