"""What an execution has stored: ids, names, records, the journal, and its observers."""
