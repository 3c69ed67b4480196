"""What people see: trees, timelines and progress. Text of theirs always stays text."""
