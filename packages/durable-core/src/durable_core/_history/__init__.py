"""What an execution has stored: ids, facts, paths, outcomes, the journal, and its observers."""
