"""What was fused, what was not and why, as text, JSON and HTML."""
